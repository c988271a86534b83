"""Linear layers that share an input, run as one FP8 matmul, with their biases and LoRA adapters."""

# `Forms` decides which parts of an `Operand` are None, and mypy cannot follow that.
# mypy: no-strict-optional

import functools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from helpers.engines.fp8_tensors import Forms, Fp8, Operand, RowScales, constant
from helpers.llama.lora import adapters_of, base_of, stacks
from helpers.llama.ops import Ops

SHORT = 2048  # tokens. With more, cuBLAS's matmul and an addition are faster than `add_matmul`


class Storable(Protocol):
    weight: Tensor
    original_weight: Tensor  # only while the weight is stored in FP8


def full_weight(linear: Storable) -> Tensor:
    """The weight's values. A layer that is stored in FP8 holds them on the CPU."""
    if linear.weight.dtype != torch.uint8:
        return linear.weight
    return linear.original_weight.to(linear.weight.device)


def joined(parts: list[Tensor], share: bool, shape: tuple[int, int]) -> Tensor:
    """Vectors end to end. If they may `share` the result's memory, the next call copies nothing."""
    first, end = parts[0], parts[0].data_ptr()
    for part in parts:
        end = end + part.nbytes if part.data_ptr() == end else 0
    if end - first.data_ptr() == first.untyped_storage().nbytes():
        return first.as_strided(shape, (shape[1], 1))
    with torch.inference_mode(False):
        out = torch.cat(parts)
        for part, place in zip(parts, out.split([*map(len, parts)]), strict=True) if share else ():
            part.data = place
    return out.view(shape)


def running_total(weight: Tensor) -> Tensor | None:
    """Inside backward: the weight's `.grad`, if autograd would only add the next gradient to it.

    With a short batch, that addition takes longer than the gradient's matmul, which can do it on
    the way. A hook, `autograd.grad` and other ranks all need the gradient by itself.
    """
    total = weight.grad if weight.is_leaf and weight.requires_grad else None
    if type(total) is not Tensor or total.is_sparse or not total.is_contiguous():
        return None
    hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    return total if alone and not hooked and torch.autograd._is_checkpoint_valid() else None


@functools.cache
def needed_forms(trains: bool, adapted: bool, biased: bool) -> tuple[Forms, Forms, Forms]:
    """Of the input in forward, of the input in backward, and of the output's gradient.

    Frozen weights need no transposes.
    """
    inputs = Forms(rows=True, plain=adapted), Forms(columns=trains, plain=adapted)
    return *inputs, Forms(True, trains, plain=adapted or biased)


class Projection:
    """One use of Q, K and V, or of gate and up, or of a single layer: forward, and then backward.

    The parameters stay where they are, under their own names. Casting them to FP8 stacks them.
    """

    def __init__(self, ops: Ops, *modules: nn.Module) -> None:
        self.ops, self.biases, self.heights, self.weights = ops, [], [], []
        linears, adapters, height, stored, self.trains = [], [], 0, 0, False
        for module in modules:
            linears.append(linear := base_of(module))
            self.heights.append(linear.out_features)
            outputs = slice(height, height := height + linear.out_features)
            if linear is not module:
                adapters += adapters_of(module, outputs)  # first, since it may unmerge
            if (bias := linear.bias) is not None:
                self.biases.append((bias, outputs))
            self.weights.append(weight := linear.weight)
            stored += weight.dtype == torch.uint8
            self.trains |= weight.requires_grad
        self.shape, self.stored = (height, linear.in_features), stored == len(modules)
        if self.stored:
            self.share = "_is_fsdp_managed_module" not in vars(linear)  # or FSDP owns them
            self.scales = joined([each.weight_scales for each in linears], True, (height, 1))
        elif stored:  # an adapter has been merged into one of them
            self.weights = [full_weight(each) for each in linears]
        self.adapters = stacks(ops, adapters) if adapters else []
        self.parameters = self.weights + [bias for bias, _ in self.biases]
        for stack in self.adapters:
            self.parameters += stack.parameters
        forms = needed_forms(self.trains, bool(adapters), bool(self.biases))
        self.input_forms, self.saved_input_forms, self.grad_forms = forms

    def stored_codes(self) -> Tensor:
        return joined(self.weights, self.share, self.shape).view(torch.float8_e4m3fn)

    def weight(self, out: Fp8 | None = None) -> Fp8:
        """W in FP8, as the forward matmul reads it."""
        if not self.stored:
            return self.ops.cast_weights(self.weights, out)
        weight = Fp8(self.stored_codes(), self.scales)
        return Fp8(*map(Tensor.copy_, out, weight)) if out else weight

    def transposed(self, scales: Tensor, out: Tensor | None = None) -> Tensor:
        """The same values, transposed. Casting again is cheap, and saves keeping a copy."""
        if self.stored:
            return self.ops.transpose([self.stored_codes()], None, out)
        return self.ops.transpose(self.weights, scales, out)

    def weight_grads(self, grad: Fp8, x: Fp8) -> Sequence[Tensor | None]:
        """G.T @ X, from the transposes of both. None stands for one that is in `.grad` already."""
        totals = [*map(running_total, self.weights)]
        if x.data.shape[1] <= SHORT and all(total is not None for total in totals):
            for total, rows in zip(totals, grad.data.split_with_sizes(self.heights), strict=True):
                self.ops.add_matmul(total, Fp8(rows, grad.inverse_scale), x)
            return [None] * len(totals)
        dtype = next(weight.dtype for weight in self.weights if weight.requires_grad)
        whole = self.ops.matmul(grad, x, dtype)
        return whole.split_with_sizes(self.heights) if len(self.heights) > 1 else [whole]

    def output(self, x: Operand, dtype: torch.dtype) -> Tensor:
        """X @ W.T."""
        weight = self.weight()
        self.scales = weight.inverse_scale
        self.token_scales = x.rows.inverse_scale
        out = self.ops.matmul(x.rows, weight, dtype, True)
        for bias, outputs in self.biases:
            out[:, outputs] += bias
        for adapter in self.adapters:
            adapter.add_output(x.plain, out)
        return out

    def kept(self) -> list[Tensor]:
        """What forward leaves on this object, for backward."""
        thin = (
            x for stack in self.adapters for x in (stack.a, stack.b, stack.hidden, *stack.seeds)
        )
        return [self.scales, self.token_scales, *thin]

    def input_scale(self) -> Tensor:
        """A weight's gradient sums over the tokens, so there they must all have the same scale."""
        return self.token_scales.max() if self.trains else constant(1.0, self.scales.device)

    def row_scales(self) -> RowScales:
        """Backward starts here: the output's gradient is cast with these."""
        self.largest = self.scales.max()
        return RowScales(self.scales, self.largest)

    def cast_gradient(self, out_grad: Tensor) -> Operand:
        return self.ops.cast_gradient(out_grad, self.grad_forms, self.row_scales())

    def input_grad(self, grad: Operand, dtype: torch.dtype) -> Tensor:
        """G @ W."""
        weight = Fp8(self.transposed(self.scales), self.largest)
        d_x = self.ops.matmul(grad.rows, weight, dtype, fast_accum=True)
        for adapter in self.adapters:
            adapter.add_input_grad(grad.plain, d_x)
        return d_x

    def parameter_grads(self, grad: Operand, x: Operand) -> list[Tensor | None]:
        """In the order of `parameters`. Call it after `input_grad`."""
        grads: list[Tensor | None] = [None] * len(self.weights)
        if self.trains:
            grads = [*self.weight_grads(grad.columns, x.columns)]
        for bias, outputs in self.biases:
            grads.append(grad.plain[:, outputs].sum(0) if bias.requires_grad else None)
        for adapter in self.adapters:
            grads += adapter.parameter_grads(x.plain)
        return grads

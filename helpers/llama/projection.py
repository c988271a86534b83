"""Linear layers that share an input, run as one FP8 matmul, with their biases and LoRA adapters."""

# `Forms` decides which parts of an `Operand` are None, and mypy cannot follow that.
# mypy: no-strict-optional

from typing import Protocol

import torch
from torch import Tensor, nn

from helpers.engines.fp8_tensors import Forms, Fp8, Operand, RowScales
from helpers.llama.lora import adapters_of, base_of, stacks
from helpers.llama.ops import Ops


class Storable(Protocol):
    weight: Tensor
    original_weight: Tensor  # only while the weight is stored in FP8


def full_weight(linear: Storable) -> Tensor:
    """The weight's values. A layer that is stored in FP8 holds them on the CPU."""
    if linear.weight.dtype != torch.uint8:
        return linear.weight
    return linear.original_weight.to(linear.weight.device)


def joined(parts: list[Tensor], share: bool) -> Tensor:
    """Vectors end to end. If they may `share` the result's memory, the next call copies nothing."""
    first, sizes = parts[0], [part.numel() for part in parts]
    start, whole = first.data_ptr(), sum(sizes) * first.element_size()
    offsets = (part.data_ptr() - part.storage_offset() * part.element_size() for part in parts)
    if first.untyped_storage().nbytes() == whole and all(each == start for each in offsets):
        return first.as_strided((sum(sizes),), (1,))
    with torch.inference_mode(False):
        out = torch.cat(parts)
        for part, place in zip(parts, out.split(sizes), strict=True) if share else ():
            part.data = place
    return out


class Projection:
    """One use of Q, K and V, or of gate and up, or of a single layer: forward, and then backward.

    The parameters stay where they are, under their own names. Casting them to FP8 stacks them.
    """

    def __init__(self, ops: Ops, *modules: nn.Module) -> None:
        self.ops, self.biases, self.heights = ops, [], []
        linears, adapters, start = [base_of(module) for module in modules], [], 0
        for module, linear in zip(modules, linears, strict=True):
            outputs = slice(start, start := start + linear.out_features)
            self.heights.append(linear.out_features)
            adapters += adapters_of(module, outputs)
            if linear.bias is not None:
                self.biases.append((linear.bias, outputs))
        self.weights, self.adapters = [linear.weight for linear in linears], stacks(adapters)
        stored = [weight.dtype == torch.uint8 for weight in self.weights]
        self.stored = all(stored)
        if self.stored:
            self.share = not hasattr(linears[0], "_is_fsdp_managed_module")  # or FSDP owns them
            self.scales = joined([linear.weight_scales for linear in linears], True)[:, None]
        elif any(stored):  # an adapter has been merged into one of them
            self.weights = [full_weight(linear) for linear in linears]
        self.parameters = [*self.weights, *(bias for bias, _ in self.biases)]
        self.parameters += [matrix for stack in self.adapters for matrix in stack.parameters]

        # The forms that each matmul's operands must come in. Frozen weights need no transposes.
        self.trains, adapted = any(w.requires_grad for w in self.weights), bool(self.adapters)
        self.input_forms = Forms(rows=True, plain=adapted)
        self.saved_input_forms = Forms(columns=self.trains, plain=adapted)
        self.grad_forms = Forms(True, self.trains, plain=adapted or bool(self.biases))

    def stored_codes(self) -> Tensor:
        codes = joined(self.weights, self.share)
        return codes.view(torch.float8_e4m3fn).view(sum(self.heights), -1)

    def output(self, x: Operand, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        """X @ W.T. With a `residual` to add it to, X has a scale for each token."""
        if self.stored:
            weight = Fp8(self.stored_codes(), self.scales)
        else:
            weight = self.ops.cast_weights(self.weights)
            self.scales = weight.inverse_scale
        if residual is None:
            out = self.ops.matmul(x.rows, weight, dtype, fast_accum=True)
        else:
            out = self.ops.matmul_add(residual, x.rows, weight)
        for bias, outputs in self.biases:
            out[:, outputs] += bias
        for adapter in self.adapters:
            adapter.add_output(x.plain, out)
        return out

    def row_scales(self) -> RowScales:
        """Backward starts here: the output's gradient is cast with these."""
        self.largest = self.scales.max()
        return RowScales(self.scales, self.largest)

    def cast_gradient(self, out_grad: Tensor) -> Operand:
        return self.ops.cast_gradient(out_grad, self.grad_forms, self.row_scales())

    def input_grad(self, grad: Operand, dtype: torch.dtype) -> Tensor:
        """G @ W. Casting the weights again is cheap, and saves keeping a copy of every one."""
        if self.stored:
            transposed = self.ops.transpose(self.stored_codes())
        else:
            transposed = self.ops.transposed_weights(self.weights, self.scales)
        d_x = self.ops.matmul(grad.rows, Fp8(transposed, self.largest), dtype, fast_accum=True)
        for adapter in self.adapters:
            adapter.add_input_grad(grad.plain, d_x)
        return d_x

    def parameter_grads(self, grad: Operand, x: Operand) -> list[Tensor | None]:
        """G.T @ X, and the rest, in the order of `parameters`. Call it after `input_grad`."""
        grads: list[Tensor | None] = [None] * len(self.weights)
        if self.trains:
            dtype = next(weight.dtype for weight in self.weights if weight.requires_grad)
            d_weights = self.ops.matmul(grad.columns, x.columns, dtype)
            grads = list(d_weights.split_with_sizes(self.heights))
        for bias, outputs in self.biases:
            grads.append(grad.plain[:, outputs].sum(0) if bias.requires_grad else None)
        for adapter in self.adapters:
            grads += adapter.parameter_grads(x.plain)
        return grads

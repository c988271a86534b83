"""Linear layers that share an input, run as one FP8 matmul, with their biases and LoRA adapters."""

from typing import Any

import torch
from torch import Tensor, nn

from helpers.engines.fp8_tensors import Forms, Fp8, constant
from helpers.engines.llama.lora import adapters_of, base_of, stacks

COLUMNS = Forms(columns=True)


def full_weight(linear: Any, device: Any = None) -> Tensor:
    """The weight's values. One that is stored in FP8 holds bytes, and its layer holds the scale."""
    if linear.weight.dtype != torch.uint8:
        return linear.weight
    values = linear.weight.view(torch.float8_e4m3fn).float() * linear.weight_scale
    return values.view(linear.out_features, -1).to(linear.weight_dtype).to(device)


def stacked_codes(parts: list[Tensor], height: int) -> Tensor:
    """Stored weights as one E4M3 matrix. They share one buffer until the model is moved."""
    first, count = parts[0], sum(part.numel() for part in parts)
    shared = all(part.data_ptr() - part.storage_offset() == first.data_ptr() for part in parts)
    whole = shared and first.untyped_storage().nbytes() == count
    codes = first.as_strided((count,), (1,)) if whole else torch.cat(parts)
    return codes.view(torch.float8_e4m3fn).view(height, -1)


class Projection:
    """One use of Q, K and V, or of gate and up, or of a single layer: forward, and then backward.

    The parameters stay where they are, under their own names. Casting them to FP8 stacks them.
    """

    def __init__(self, ops: Any, *modules: nn.Module) -> None:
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
            self.scale = constant(linears[0].weight_scale, self.weights[0].device)
        elif any(stored):  # an adapter has been merged into one of them
            self.weights = [full_weight(linear) for linear in linears]
        self.parameters = [*self.weights, *(bias for bias, _ in self.biases)]
        self.parameters += [matrix for stack in self.adapters for matrix in stack.parameters]

        # The forms that each matmul's operands must come in. Frozen weights need no transposes.
        self.trains, adapted = any(w.requires_grad for w in self.weights), bool(self.adapters)
        self.input_forms = Forms(rows=True, plain=adapted)
        self.saved_input_forms = Forms(columns=self.trains, plain=adapted)
        self.grad_forms = Forms(True, self.trains, plain=adapted or bool(self.biases))

    def output(self, x: Any, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        """X @ W.T. With a `residual` to add it to, X has a scale for each token."""
        if self.stored:
            weight = Fp8(stacked_codes(self.weights, sum(self.heights)), self.scale)
        else:
            weight = self.ops.cast_weights(self.weights)
            self.scale = weight.inverse_scale
        if residual is None:
            out = self.ops.matmul(x.rows, weight, dtype, fast_accum=True)
        else:
            out = self.ops.matmul_add(residual, x.rows, weight)
        for bias, outputs in self.biases:
            out[:, outputs] += bias
        for adapter in self.adapters:
            adapter.add_output(x.plain, out)
        return out

    def input_grad(self, grad: Any, dtype: torch.dtype) -> Tensor:
        """G @ W. Casting the weights again is cheap, and saves keeping a copy of every one."""
        if self.stored:
            codes = stacked_codes(self.weights, sum(self.heights))
            transposed = Fp8(self.ops.transpose(codes), self.scale)
        else:
            transposed = self.ops.cast(self.weights, "e4m3", COLUMNS, self.scale).columns
        d_x = self.ops.matmul(grad.rows, transposed, dtype, fast_accum=True)
        for adapter in self.adapters:
            adapter.add_input_grad(grad.plain, d_x)
        return d_x

    def parameter_grads(self, grad: Any, x: Any) -> list[Tensor | None]:
        """G.T @ X, and the rest, in the order of `parameters`. Call it after `input_grad`."""
        grads: list[Tensor | None] = [None] * len(self.weights)
        if self.trains:
            d_weights = self.ops.matmul(grad.columns, x.columns, self.weights[0].dtype)
            grads = list(d_weights.split_with_sizes(self.heights))
        for bias, outputs in self.biases:
            grads.append(grad.plain[:, outputs].sum(0) if bias.requires_grad else None)
        for adapter in self.adapters:
            grads += adapter.parameter_grads(x.plain)
        return grads

"""A linear function on PyTorch's own FP8 matmul, with current scaling. It needs no TE."""

from typing import Any

import torch
from torch import Tensor

from helpers.engines import fp8_ops as ops
from helpers.engines.derivatives import refuse_second_derivative
from helpers.engines.fp8_tensors import DTYPES
from helpers.engines.trials import Trial, judge
from helpers.numerics.recipes import Recipe

UNUSED = None, None


def cast(x: Tensor, fmt: str, factors: Tensor | None = None) -> tuple[ops.Fp8, ops.Fp8]:
    """`x` and its transpose in FP8, scaled by its own amax. If that is bad, so is the scale.

    Its columns are first multiplied by any `factors`.
    """
    if factors is None:
        largest = torch.linalg.vector_norm(x, torch.inf).float()
    else:
        largest = (torch.linalg.vector_norm(x, torch.inf, dim=0) * factors[:, 0]).max()
    inverse_scale = (largest / torch.finfo(DTYPES[fmt]).max).clamp(min=1e-36)
    return ops.cast_and_transpose([x], ops.Slot(DTYPES[fmt], inverse_scale, None), factors=factors)


class Fp8Matmuls(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, factors: Tensor, recipe: Recipe, dtype: torch.dtype
    ) -> Tensor:
        (x8, x8_t), (w8, w8_t) = cast(x, recipe.forward), cast(weight, recipe.forward)
        ctx.recipe, ctx.dtypes, ctx.factors = recipe, (x.dtype, weight.dtype), factors
        needs_x, needs_weight = ctx.needs_input_grad[:2]  # a frozen layer need not keep its input
        ctx.save_for_backward(*(x8_t if needs_weight else UNUSED), *(w8_t if needs_x else UNUSED))
        return ops.matmul(x8, ops.Fp8(w8.data, w8.inverse_scale * factors), dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        x8_t, w8_t = ops.Fp8(*saved[:2]), ops.Fp8(*saved[2:])
        g8, g8_t = cast(grad, ctx.recipe.gradient, ctx.factors)
        dx = ops.matmul(g8, w8_t, ctx.dtypes[0]) if ctx.needs_input_grad[0] else None
        dw = ops.matmul(g8_t, x8_t, ctx.dtypes[1]) if ctx.needs_input_grad[1] else None
        return dx, dw, None, None, None


@torch.compiler.disable
def linear(
    x: Tensor, weight: Tensor, factors: Tensor, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    """(x @ weight.T) * factors.T, where `factors` is [outputs, 1]."""
    with torch.autocast("cuda", enabled=False):
        return Fp8Matmuls.apply(x, weight, factors, recipe, dtype)


def trial() -> Trial:
    """Run Triton's casts, and every kind of FP8 matmul that the fused engine needs."""
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = torch.randn(3, 64, 64, generator=generator, device="cpu").float()
    inputs, weights = (part.cuda().requires_grad_() for part in (x.bfloat16(), weight))
    y = linear(inputs, weights, weights.new_ones(64, 1), Recipe("current"), torch.bfloat16)
    grads = torch.autograd.grad(y, (inputs, weights), grad.to(y))
    slot = ops.Slot(DTYPES["e4m3"], weights.new_ones(()), None)
    y8 = ops.matmul_to_fp8(cast(inputs, "e4m3")[0], cast(weights, "e4m3")[0], slot)
    return judge([y, y8.data, *grads], [x @ weight.T, x @ weight.T, grad @ weight, grad.T @ x])

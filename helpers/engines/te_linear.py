"""A linear function on Transformer Engine's kernels, for weights that some other module owns."""

import functools
from collections.abc import Iterable, Sequence

import torch
import transformer_engine.pytorch as te
from torch import Tensor
from transformer_engine.common import recipe as te_recipes

from helpers.engines.derivatives import refuse_second_derivative
from helpers.engines.te import te_recipe
from helpers.numerics.recipes import Recipe


@functools.cache
def weightless_linear(
    shape: torch.Size, recipe: Recipe, device: torch.device
) -> tuple[te.Linear, te_recipes.Recipe]:
    """A `te.Linear` without weights. Only delayed scaling keeps state, so layers can share one."""
    return te.Linear(shape[1], shape[0], bias=False, device="meta"), te_recipe(recipe)


def keep_bad_values_visible(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """TE clips an infinity, and under current scaling it then gives the whole tensor a scale of 1.

    So we read each operand once more. If one is not finite, every row of each result starts with
    a NaN. Writing the whole result would cost twice as much again.
    """

    def largest(operand: Tensor) -> Tensor:
        return torch.linalg.vector_norm(operand.detach(), torch.inf)

    def mark(results: Iterable[Tensor | None], amax: Tensor) -> None:
        for result in results:
            if result is not None:
                result.data[..., :1].add_(amax, alpha=0)  # 0 * infinity is NaN

    def after_backward(results: "Iterable[Tensor | None]", grads: "Sequence[Tensor]") -> None:
        mark(results, seen.maximum(largest(grads[0])))

    seen = largest(x).maximum(largest(weight)).to(out.dtype)  # autocast's own cast can overflow
    mark([out], seen)
    if out.grad_fn is not None:
        out.grad_fn.register_hook(after_backward)


@torch.compiler.disable
def matmul(x: Tensor, weight: Tensor, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    if recipe.hadamard and {x.dtype, dtype} != {torch.bfloat16}:
        with torch.autocast("cuda", torch.bfloat16):  # TE rotates BF16 inputs and gradients only
            return matmul(x.bfloat16(), weight, recipe, torch.bfloat16)
    if not torch.is_autocast_enabled("cuda"):  # TE then wants one dtype
        weight = weight.to(dtype)
    layer, settings = weightless_linear(weight.shape, recipe, x.device)
    weight = torch.ops.aten._unsafe_view(weight, weight.shape)  # an alias, which we may empty
    # Opened here, not around the model, so that activation checkpointing recomputes in FP8 too.
    with te.autocast(enabled=True, recipe=settings):
        out = torch.func.functional_call(layer, {"weight": weight}, (x,), tie_weights=False)
    keep_bad_values_visible(out, x, weight)
    if out.requires_grad:
        out.register_hook(refuse_second_derivative)
        # TE saves the weight beside its rounded copy, but then reads only its shape. This one is
        # no parameter, so its values would cost up to four bytes each until the backward pass.
        if not getattr(settings, "backward_override", None):
            weight.data = weight.new_full((), torch.nan).expand_as(weight)
    return out


def linear(
    x: Tensor, weight: Tensor, factors: Tensor, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    """(x @ weight.T) * factors.T, where `factors` is [outputs, 1].

    The scaling stays in sight of torch.compile, which spares it a copy of the output in FP32.
    """
    return (matmul(x, weight, recipe, dtype) * factors.T).to(dtype)

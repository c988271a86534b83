"""A linear function on Transformer Engine's kernels, for weights that some other module owns."""

import functools
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor

from helpers.engines.te import te_recipe
from helpers.numerics.recipes import Recipe


@functools.cache
def weightless_linear(
    shape: torch.Size, bias: bool, recipe: Recipe, device: torch.device
) -> tuple[Any, Any]:
    """A `te.Linear` without weights. Only delayed scaling keeps state, so layers can share one."""
    return te.Linear(shape[1], shape[0], bias=bias, device="meta"), te_recipe(recipe)


@torch.compiler.disable
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    if recipe.hadamard and {x.dtype, dtype} != {torch.bfloat16}:
        with torch.autocast("cuda", torch.bfloat16):  # TE rotates BF16 inputs and gradients only
            return linear(x.bfloat16(), weight, bias, recipe, torch.bfloat16).to(dtype)
    # cuBLAS adds only a 16-bit bias, and TE would round an FP32 one to fit.
    inside = {} if bias is None or dtype == torch.float32 else {"bias": bias}
    layer, settings = weightless_linear(weight.shape, bool(inside), recipe, x.device)
    # Opened here, not around the model, so that activation checkpointing recomputes in FP8 too.
    with te.autocast(enabled=True, recipe=settings):
        out = torch.func.functional_call(
            layer, {"weight": weight, **inside}, (x,), tie_weights=False
        )
    if bias is not None and not inside:
        return out + bias
    # TE returns a view, which autograd forbids `ReLU(inplace=True)` to change. Nothing else holds
    # its memory, so it can be handed on as a tensor of its own, as `torch.matmul` does.
    return torch.ops.aten._unsafe_view(out, out.shape)

"""Two things that notebooks 06 and 07 show live on an FP8 GPU, for readers who have none."""

from typing import Any

import torch

from helpers.analysis.measure import saved_tensors
from helpers.model.gpt import build_model
from helpers.sizes import Size


def te_refusal() -> str:
    """What Transformer Engine says to an FP8 pass over 1 x 9 tokens."""
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    try:
        with torch.no_grad(), te.autocast(enabled=True, recipe=Float8CurrentScaling()):
            te.Linear(128, 128)(torch.randn(1, 9, 128, device="cuda"))
    except ValueError as error:
        return str(error)
    return "nothing: this release takes such a shape"


def fused_block_keeps() -> list[tuple[str, int]]:
    """Each activation's dtype, and its bytes per token and unit of width."""
    block = build_model(Size(256, 1, 2, 64, 1), "fp8", "fused").block(0)
    x = torch.randn(1, 64, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    saved = saved_tensors(lambda: block(x), ignore=block.parameters())
    large = [tensor for tensor in saved if 64 in tensor.shape and tensor.bytes >= x.numel()]
    return [(str(t.dtype).removeprefix("torch."), t.bytes // x.numel()) for t in large]


def measure() -> dict[str, Any]:
    return {"te_refusal": te_refusal(), "fused_block_keeps": fused_block_keeps()}

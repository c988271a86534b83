"""One transformer block, moved from PyTorch to Transformer Engine a step at a time.

Notebook 04 writes the same steps out; a test keeps the two alike.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.experiments.fusion import Bench

# Wide enough for the matmuls to outweigh everything else, so that FP8 can win.
WIDTH, HEADS, BATCH, TIME = 4096, 32, 8, 1024


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.proj = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(-1, (self.heads, -1)) for t in self.qkv(x).chunk(3, dim=-1))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def with_linear(width: int, heads: int) -> Block:
    import transformer_engine.pytorch as te

    block = Block(width, heads)
    block.qkv[1] = te.Linear(width, 3 * width, bias=False)
    block.proj = te.Linear(width, width, bias=False)
    block.mlp[1] = te.Linear(width, 4 * width, bias=False)
    block.mlp[3] = te.Linear(4 * width, width, bias=False)
    return block


def with_layernorm_linear(width: int, heads: int) -> Block:
    import transformer_engine.pytorch as te

    block = with_linear(width, heads)
    block.qkv = te.LayerNormLinear(width, 3 * width, bias=False)
    return block


def with_layernorm_mlp(width: int, heads: int) -> Block:
    import transformer_engine.pytorch as te

    block = with_layernorm_linear(width, heads)
    block.mlp = te.LayerNormMLP(width, 4 * width, activation="gelu", bias=False)
    return block


def transformer_layer(width: int, heads: int, layout: str = "bshd") -> nn.Module:
    import transformer_engine.pytorch as te

    return te.TransformerLayer(
        width,
        4 * width,
        heads,
        bias=False,
        self_attn_mask_type="causal",
        attn_input_format=layout,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
    )


def fp8() -> AbstractContextManager[object]:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling, Format

    recipe = DelayedScaling(fp8_format=Format.HYBRID, amax_history_len=16, amax_compute_algo="max")
    return te.autocast(enabled=True, recipe=recipe)


def influence(block: Callable[[Tensor], Tensor], x: Tensor) -> list[list[bool]]:
    """Change token 5 of sequence 2. Which of each sequence's first 16 outputs move?"""
    changed = x.clone()
    changed[2, 5] *= -1
    with torch.no_grad():
        return (block(changed) != block(x)).any(dim=-1)[:, :16].tolist()


STEPS: dict[str, Callable[[int, int], nn.Module]] = {
    "PyTorch": Block,
    "te.Linear": with_linear,
    "te.LayerNormLinear": with_layernorm_linear,
    "te.LayerNormMLP": with_layernorm_mlp,
    "te.TransformerLayer": transformer_layer,
}


def every_step(bench: Bench) -> Iterator[dict[str, Any]]:
    for context in None, fp8:
        for step, make in STEPS.items():
            if context is None or make is not Block:
                yield bench.measure(step, bench.build(make, WIDTH, HEADS), context)
                gc.collect()


def measure() -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        reference = Block(WIDTH, HEADS)
        x = torch.randn(BATCH, TIME, WIDTH, dtype=torch.bfloat16)
    bench = Bench(reference, x)
    return {
        "shape": [BATCH, TIME, WIDTH],
        "rows": list(every_step(bench)),
        "influence": {
            layout: influence(bench.build(transformer_layer, WIDTH, HEADS, layout), x)
            for layout in ("bshd", "sbhd")
        },
    }

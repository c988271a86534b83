"""One transformer block, moved from PyTorch to Transformer Engine a step at a time.

Notebook 04 writes the same steps out; a test keeps the two alike.
"""

import copy
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.analysis.measure import kernel_times, saved_tensors, time_ms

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
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def weights_of(block: nn.Module) -> list[nn.Parameter]:
    """Every step lists its weights in the same order. TE may add empty ones for absent biases."""
    return [weight for weight in block.parameters() if weight.numel()]


def error(values: list[Tensor], references: list[Tensor]) -> float:
    """The relative error of several tensors taken as one, computed where they are."""
    pairs = zip(values, references, strict=True)
    off = torch.stack([(value.float() - reference).norm() for value, reference in pairs]).norm()
    return (off / torch.stack([reference.norm() for reference in references]).norm()).item()


class Bench:
    """Gives blocks the same weights and input, and holds each against the FP32 PyTorch block."""

    def __init__(self, reference: nn.Module, x: Tensor) -> None:
        self.x, self.grad = x, torch.randn_like(x)
        # Rounded first, so that an error comes from the arithmetic and not from the weights.
        exact = copy.deepcopy(reference).to(x.device, x.dtype).float()
        self.weights = [weight.detach().to(x.dtype) for weight in weights_of(exact)]
        output = exact(x.float())
        self.grads = list(torch.autograd.grad(output, weights_of(exact), self.grad.float()))
        self.output = output.detach()

    def build(self, make: Callable[..., nn.Module], *args: Any) -> nn.Module:
        """`make(*args)` on the input's device and in its dtype, with the reference's weights."""
        with torch.device(self.x.device):
            block = make(*args).to(self.x.dtype)
        with torch.no_grad():
            for weight, source in zip(weights_of(block), self.weights, strict=True):
                weight.copy_(source.view(weight.shape))
        return block

    def measure(
        self,
        step: str,
        block: nn.Module,
        fp8: Callable[[], AbstractContextManager[object]] | None = None,
    ) -> dict[str, Any]:
        """Errors, kernels, saved tensors and time of one forward and backward pass."""
        x, weights = self.x.detach().requires_grad_(), weights_of(block)

        def forward() -> Tensor:
            with (fp8 or nullcontext)():
                return block(x)

        def both() -> tuple[Tensor, list[Tensor]]:
            output = forward()
            return output.detach(), list(torch.autograd.grad(output, [x, *weights], self.grad)[1:])

        # The timed passes come first: they also settle the delayed scales.
        # The speed of a busy GPU wanders, so it needs many repeats.
        graph_ms = time_ms(both, repeats=40, graph=True) if x.is_cuda else None
        eager_ms = time_ms(both, repeats=20 if x.is_cuda else 3)
        output, grads = both()
        kernels = quickest([launches(both) for _ in range(3)])
        saved = saved_tensors(forward, ignore=weights)
        weight_shapes = [sorted(weight.shape) for weight in weights]
        return {
            "step": step,
            "precision": "fp8" if fp8 else PRECISIONS[x.dtype],
            "output_error": error([output], [self.output]),
            "gradient_error": error(grads, self.grads),
            "eager_ms": eager_ms,
            "graph_ms": graph_ms,
            "forward_kernels": len(launches(forward)),
            "kernels": kernels,
            "saved": [
                {
                    "shape": list(tensor.shape),
                    "dtype": str(tensor.dtype).removeprefix("torch."),
                    "bytes": tensor.bytes,
                    "weight": sorted(tensor.shape) in weight_shapes,
                }
                for tensor in saved
            ],
        }


def launches(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Kernel names, without C++ namespaces, and their microseconds."""
    namespaces = re.compile(r"^void |\(anonymous namespace\)::|\w+::")
    return [
        (namespaces.sub("", name)[:200], round(microseconds, 1))
        for name, microseconds in kernel_times(work)
        if not name.startswith(("Memcpy", "Memset"))
    ]


def quickest(passes: list[list[tuple[str, float]]]) -> list[tuple[str, float]]:
    """Each kernel's best time over several passes: in any one, a few are held up."""
    whole = [kernels for kernels in passes if len(kernels) == max(map(len, passes))]
    return [min(same, key=lambda kernel: kernel[1]) for same in zip(*whole, strict=True)]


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

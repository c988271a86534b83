"""The ways of taking a training step that the benchmark compares."""

from dataclasses import dataclass

BASELINE = "bf16-compiled"


@dataclass(frozen=True)
class Case:
    summary: str
    precision: str
    engine: str = "torch"
    recipe: str | None = None
    compile: bool = False
    graph: bool = True
    optimizer: str = "adamw"
    recompute: bool = False  # rebuild LayerNorm's and GELU's outputs, as the fused engine does
    torchao: bool = False


CASES = {
    "fp32": Case("FP32, without TF32", "fp32", graph=False),
    "bf16-eager": Case("BF16 activations and matmuls", "bf16", graph=False),
    "bf16-compiled": Case("torch.compile and a CUDA graph", "bf16", compile=True),
    "bf16-recompute": Case("norms and GELU recomputed", "bf16", compile=True, recompute=True),
    "bf16-lean": Case(
        "recomputation and 8-bit AdamW",
        "bf16",
        compile=True,
        recompute=True,
        optimizer="adamw-8bit",
    ),
    "bf16-te": Case("TE's layer in BF16", "bf16", "te"),
    "fp8-te": Case("TE, delayed scaling", "fp8", "te", "delayed"),
    "fp8-te-eager": Case("TE, delayed scaling, no CUDA graph", "fp8", "te", "delayed", graph=False),
    "fp8-te-current": Case("TE, current scaling", "fp8", "te", "current"),
    "fp8-te-block": Case("TE, block scaling", "fp8", "te", "block"),
    "fp8-torchao": Case("torchao's FP8 linear layers, compiled", "fp8", compile=True, torchao=True),
    "fp8-fused": Case("the fused FP8 block", "fp8", "fused"),
    "fp8-fused-lean": Case("fused FP8 and 8-bit AdamW", "fp8", "fused", optimizer="adamw-8bit"),
}

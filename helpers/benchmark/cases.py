"""The ways of taking a training step that the benchmark compares. See docs/results.md."""

from dataclasses import dataclass

BASELINE = "bf16-compiled"


@dataclass(frozen=True)
class Case:
    precision: str
    engine: str = "torch"
    recipe: str | None = None
    compile: bool = False
    graph: bool = True
    optimizer: str = "adamw"
    recompute: bool = False  # rebuild LayerNorm's and GELU's outputs, as the fused engine does
    torchao: bool = False


CASES = {
    "fp32": Case("fp32", graph=False),
    "bf16-eager": Case("bf16", graph=False),
    "bf16-compiled": Case("bf16", compile=True),
    "bf16-recompute": Case("bf16", compile=True, recompute=True),
    "bf16-lean": Case("bf16", compile=True, recompute=True, optimizer="adamw-8bit"),
    "bf16-te": Case("bf16", "te"),
    "fp8-te": Case("fp8", "te", "delayed"),
    "fp8-te-eager": Case("fp8", "te", "delayed", graph=False),
    "fp8-te-current": Case("fp8", "te", "current"),
    "fp8-te-block": Case("fp8", "te", "block"),
    "fp8-torchao": Case("fp8", compile=True, torchao=True),
    "fp8-fused": Case("fp8", "fused"),
    "fp8-fused-lean": Case("fp8", "fused", optimizer="adamw-8bit"),
}

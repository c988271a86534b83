"""The Llamas' sizes, and the ways of taking a step that are compared. See docs/results.md."""

from dataclasses import dataclass, replace

GPT_SIZES = ("mini", "small", "wide", "xl")  # of helpers.SIZES
BASELINE = "bf16-compiled"
BROKEN = "fp8-broken"  # wrong on purpose, to prove that the check of the gradients can fail
REFERENCE = "fp32-gradients"  # a job that is not timed: it gives the right gradients
WRONG = "wrong gradients"  # the status of a case that fails the check
# The precision of the output head's matmuls, and the `keep_head` that asks for it.
HEADS: dict[str, bool | str] = {"bf16": True, "fp8 gradients": "logits", "fp8": False}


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
    liger: bool = False
    head: str = "bf16"  # one of HEADS
    scaled: bool = True  # otherwise, the first step's gradients are cast with a scale of 1
    split_qkv: bool = False  # avoid a slow path of TE's: see benchmarks/experiments/te_split.py
    # The rest are for the sizes that run under `Trainer`.
    chunked: bool = True  # otherwise, the model is as transformers builds it
    cudnn: bool = False  # whether torch may choose cuDNN's attention, as it does by default
    checkpointing: bool = False
    padding_free: bool = False
    nf4: bool = False  # QLoRA's frozen weights, from bitsandbytes


CASES = {
    "fp32": Case("fp32", graph=False),
    "bf16-eager": Case("bf16", graph=False),
    "bf16-compiled": Case("bf16", compile=True),
    "bf16-recompute": Case("bf16", compile=True, recompute=True),
    "bf16-8bit": Case("bf16", compile=True, recompute=True, optimizer="adamw-8bit"),
    "bf16-te": Case("bf16", "te"),
    "fp8-te": Case("fp8", "te", "delayed"),
    "fp8-te-eager": Case("fp8", "te", "delayed", graph=False),
    "fp8-te-current": Case("fp8", "te", "current"),
    "fp8-te-block": Case("fp8", "te", "block"),
    "fp8-torchao": Case("fp8", compile=True, torchao=True),
    "fp8-fused": Case("fp8", "fused"),
    "fp8-fused-8bit": Case("fp8", "fused", optimizer="adamw-8bit"),
    BROKEN: Case("fp8", "fused", scaled=False),
}
TE_SPLIT = {"fp8-te-split": Case("fp8", "te", "delayed", split_qkv=True)}  # recorded apart
LLAMA_CASES = {
    "bf16-compiled": Case("bf16", compile=True),
    "bf16-lean": Case("bf16", compile=True, optimizer="lean"),
    "bf16-liger": Case("bf16", liger=True),
    "fp8-te": Case("fp8", "te", "delayed"),
    "fp8-te-current": Case("fp8", "te", "current"),
    "fp8-torchao": Case("fp8", compile=True, torchao=True),
    "fp8-fused-bf16-head": Case("fp8", "fused"),
    "fp8-fused-fp8-head": Case("fp8", "fused", head="fp8"),
    "fp8-fused": Case("fp8", "fused", head="fp8 gradients"),
    "fp8-fused-lean": Case("fp8", "fused", head="fp8 gradients", optimizer="lean"),
    BROKEN: Case("fp8", "fused", head="fp8 gradients", scaled=False),
}
FUSED = Case("fp8", "fused", head="fp8 gradients", cudnn=True)  # every default is left alone
# Under `Trainer`, the baseline is whichever of these is fastest.
BF16_WAYS = {
    "bf16-eager": Case("bf16", chunked=False),
    "bf16-compiled": Case("bf16", compile=True),
    "bf16-liger": Case("bf16", liger=True),
}
RIVALS = {
    "bf16-defaults": Case("bf16", chunked=False, cudnn=True),
    "bf16-recompute": Case("bf16", compile=True, recompute=True),
    "bf16-checkpointing": Case("bf16", compile=True, checkpointing=True),
    "fp8-fused-checkpointing": replace(FUSED, checkpointing=True),
    "bf16-padding-free": Case("bf16", compile=True, padding_free=True),
    "fp8-fused-padding-free": replace(FUSED, padding_free=True),
    "nf4-qlora": Case("bf16", liger=True, nf4=True),
    "nf4-qlora-checkpointing": Case("bf16", liger=True, nf4=True, checkpointing=True),
}
TRAINER_CASES = BF16_WAYS | {"fp8-torchao": LLAMA_CASES["fp8-torchao"], "fp8-fused": FUSED} | RIVALS
ALL_CASES = list(CASES | LLAMA_CASES | TRAINER_CASES)
SEQUENCES = 16  # in a step under `Trainer`


@dataclass(frozen=True)
class LlamaSize:
    name: str
    width: int
    hidden: int  # the MLP's width
    layers: int
    heads: int
    kv_heads: int
    batch: int  # under `Trainer`, of a micro-batch
    context: int = 2048
    vocabulary: int = 128256
    tied: bool = False  # whether the head shares the embedding's weight
    weights: str = "fp32"
    lora_rank: int | None = None
    checkpointing: bool = False
    lora_dropout: float = 0.0
    trainer: bool = False  # whether it runs under `Trainer`, with sequences of up to `context`
    rivals: bool = False  # whether it has the cases in RIVALS

    @property
    def baselines(self) -> list[str]:
        return list(BF16_WAYS) if self.trainer else [BASELINE]

    @property
    def cases(self) -> list[str]:
        """Lean is for BF16 weights that all train. TE's layer has no LoRA or checkpoints here."""
        if self.trainer:
            own = (name for name in TRAINER_CASES if self.rivals or name not in RIVALS)
            return [name for name in own if self.lora_rank or not TRAINER_CASES[name].nf4]
        trains_bf16 = self.weights == "bf16" and not self.lora_rank
        return [
            name
            for name, case in LLAMA_CASES.items()
            if (trains_bf16 or case.optimizer != "lean")
            and not ((self.lora_rank or self.checkpointing) and case.engine == "te")
        ]


LLAMA_1B = LlamaSize("llama-1b", 2048, 8192, 16, 32, 8, batch=8, tied=True)
LLAMA_8B = LlamaSize("llama-8b", 4096, 14336, 32, 32, 8, batch=2, weights="bf16")
LLAMA_SIZES = {
    "llama-1b": LLAMA_1B,
    "llama-1b-short": replace(LLAMA_1B, name="llama-1b-short", batch=2),
    "llama-8b": LLAMA_8B,
    "llama-8b-lora": replace(LLAMA_8B, name="llama-8b-lora", lora_rank=16),
}
TRAINER_1B = replace(LLAMA_1B, name="trainer-1b", batch=4, context=1024, trainer=True)
TRAINER_8B = replace(LLAMA_8B, batch=4, context=1024, trainer=True, lora_rank=16)
TRAINER_SIZES = {
    size.name: size
    for size in (
        replace(TRAINER_1B, rivals=True),
        replace(TRAINER_1B, name="trainer-1b-single", batch=1),
        replace(TRAINER_8B, name="trainer-8b-lora", rivals=True),
        replace(TRAINER_8B, name="trainer-8b-lora-dropout", lora_dropout=0.05),
    )
}

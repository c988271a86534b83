"""What `convert` does to the speed and memory of Hugging Face models, with random weights."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch

from helpers.assessment.layer_errors import Call
from helpers.assessment.model_copy import default_loss
from helpers.assessment.options import compiled, drop_in
from helpers.assessment.step_cost import Workload, time_and_peak
from helpers.conversion.converter import convert
from helpers.hardware.machine import detect
from helpers.hub import quiet_transformers

CONTEXT = 1024
# Each model's class in transformers, its configuration, and the sequences in a batch.
LLAMA = {"vocab_size": 32000, "num_attention_heads": 32}
MODELS: dict[str, tuple[str, dict[str, int], tuple[int, ...]]] = {
    "GPT-2": ("GPT2LMHeadModel", {}, (1, 16)),
    "Llama 2048 x 8": (
        "LlamaForCausalLM",
        {**LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8},
        (16,),
    ),
    "Llama 4096 x 4": (
        "LlamaForCausalLM",
        {**LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4},
        (16,),
    ),
}


def build(name: str, device: str) -> Any:
    kind, settings, _ = MODELS[name]
    with quiet_transformers() as transformers, torch.device(device):
        model_class = getattr(transformers, kind)
        return model_class(model_class.config_class(use_cache=False, **settings)).train()


def predict(name: str, sizes: Iterable[int]) -> dict[int, float]:
    """FP8's estimated speed, by the tokens in a step. Each linear layer runs once, and learns."""
    _, report = convert(build(name, "meta"))  # shapes, without values
    calls = [Call(row.name, CONTEXT, row.inputs, row.outputs, True, True) for row in report.layers]
    work = Workload(tuple(calls), activation_bytes=0, state_bytes=0)
    return {size: drop_in(work, report.converted, size).speedup for size in sizes}


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
    with torch.autocast("cuda", torch.bfloat16):
        loss = default_loss(model, tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def rows_for(name: str) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    model, rows = build(name, "cuda"), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    runs = {"torch": True, "te": detect().has_te_fp8, "fused": detect().fused}
    for batch in MODELS[name][2]:
        tokens = torch.randint(model.config.vocab_size, (batch, CONTEXT + 1), device="cuda")
        for is_compiled, engine in product((False, True), filter(runs.get, runs)):
            convert(model, "fp32" if engine == "torch" else "fp8", engine)
            with compiled(model) if is_compiled else nullcontext():
                ms, mib = time_and_peak(partial(step, model, optimizer, tokens), tokens.device)
            case = {
                "model": name,
                "tokens": batch * CONTEXT,
                "engine": engine,
                "compiled": is_compiled,
            }
            rows.append({**case, "step_ms": round(ms, 2), "peak_mib": round(mib, 1)})
    return rows


def measure() -> dict[str, Any]:
    return {"rows": [row for name in MODELS for row in rows_for(name)]}

"""Does a real model fine-tune as well in the fused layer? SmolLM2, emulated, over paired seeds.

It needs no GPU. Each run is scored twice: as it was trained, and then with the conversion undone.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from helpers.benchmark.llama import with_lora
from helpers.conversion.converter import convert
from helpers.errors import SettingError, one_of
from helpers.experiments.convergence import SEEDS, shakespeare
from helpers.serving import smollm
from helpers.training.optimizers import learning_rate

STEPS, BATCH, CONTEXT, HELD_OUT, RANK = 24, 2, 128, 24, 16
LR = {"full": 1e-4, "lora": 1e-3}
CASES: dict[str, dict[str, Any] | None] = {
    "full fp32": None,
    "full fp8-fused-bf16-head": {"keep_head": True},
    "full fp8-fused": {"keep_head": "logits"},
    "full fp8-fused-fp8-head": {"keep_head": False},
    "lora fp32": None,
    "lora fp8-fused-bf16-head": {"keep_head": True, "store_frozen": True},
    "lora fp8-fused": {"keep_head": "logits", "store_frozen": True},
}


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train_on(model: Any, rows: Tensor, steps: int, batch: int, lr: float, seed: int) -> list[float]:
    """AdamW on `steps` batches of the rows, each row at most once. The seed chooses them."""
    if steps * batch > len(rows):
        raise SettingError(f"{steps} steps need {steps * batch} sequences. Use more text.")
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(weights, betas=(0.9, 0.95), fused=True), []
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    for step, tokens in enumerate(rows[order[: steps * batch]].split(batch)):
        optimizer.param_groups[0]["lr"] = learning_rate(step, steps, lr)
        losses.append(loss_of(model, tokens))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return [round(loss.item(), 4) for loss in losses]


@torch.no_grad()
def held_out_loss(model: Any, rows: Tensor) -> float:
    total = sum(loss_of(model.eval(), tokens).item() * len(tokens) for tokens in rows.split(8))
    return round(total / len(rows), 5)


def measure(cases: Iterable[str] = CASES) -> dict[str, Any]:
    chosen, data, rows = [one_of("case", case, CASES) for case in cases], shakespeare(), []
    model, tokenizer = smollm.download()
    text = smollm.sequences(tokenizer, data.train, CONTEXT)
    held_out = smollm.sequences(tokenizer, data.val, CONTEXT)[::8][:HELD_OUT]
    start = held_out_loss(model, held_out)
    for case in chosen:
        for seed in SEEDS:
            torch.manual_seed(seed)
            model, method = smollm.download()[0], case.split()[0]
            model = with_lora(model, RANK) if method == "lora" else model
            if options := CASES[case]:
                convert(model, "fp8", "emulated", fuse=True, **options)
            losses = train_on(model, text, STEPS, BATCH, LR[method], seed)
            loss = undone = held_out_loss(model, held_out)
            if options:
                with warnings.catch_warnings(action="ignore"):  # stored weights stay rounded
                    undone = held_out_loss(convert(model, "fp32")[0], held_out)
            rows.append(
                {"case": case, "seed": seed, "loss": loss, "undone": undone, "losses": losses}
            )
            print(f"{case}, seed {seed}: loss {loss}, and {undone} without FP8", flush=True)
    settings = {"steps": STEPS, "tokens": BATCH * CONTEXT, "held_out_tokens": held_out.numel()}
    return {"model": smollm.NAME, "text": data.name, **settings, "start": start, "rows": rows}

"""Autoregressive generation: predict a byte, append it, repeat."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from helpers.errors import DivergedError, SettingError, at_least, explain_out_of_memory
from helpers.model.gpt import GPT


def generate(
    model: GPT,
    prompts: Sequence[str],
    max_new_tokens: int = 50,
    temperature: float = 0.0,
    *,
    top_k: int | None = None,
    seed: int = 0,
) -> list[str]:
    """Continue each prompt. Temperature 0 is greedy; above 0, `seed` fixes the draws.

    Prompts may differ in length. Beyond its context, the model sees the most recent bytes.
    Each result starts with its prompt; bytes that are not valid UTF-8 appear as U+FFFD.
    """
    if isinstance(prompts, str):
        raise SettingError("prompts is one string. Give a list of them: [prompt].")
    if not all(isinstance(prompt, str) and prompt for prompt in prompts):
        raise SettingError("A prompt is empty, or is not text. Give at least one character.")
    at_least("max_new_tokens", max_new_tokens, 0)
    if top_k is not None:
        at_least("top_k", top_k, 1)
    if not 0 <= temperature < math.inf:
        raise SettingError(f"temperature is {temperature!r}. Give 0 for greedy, or more to sample.")

    rows = [list(prompt.encode()) for prompt in prompts]
    generator = torch.Generator().manual_seed(seed)
    with model.evaluating(), explain_out_of_memory("generating", "Give fewer prompts at once."):
        for _ in range(max_new_tokens if rows else 0):
            chosen = pick(next_logits(model, rows), temperature, top_k, generator)
            for row, token in zip(rows, chosen.tolist(), strict=True):
                row.append(token)
    return [bytes(row).decode(errors="replace") for row in rows]


def next_logits(model: GPT, rows: list[list[int]]) -> Tensor:
    """Pad the rows on the right, and read each one's last real position."""
    recent = [row[-model.size.context :] for row in rows]
    longest = max(map(len, recent))
    tokens = torch.tensor([row + [0] * (longest - len(row)) for row in recent])
    logits = model(tokens.to(model.device))
    last = logits[range(len(recent)), [len(row) - 1 for row in recent]].cpu()
    if not last.isfinite().all():
        raise DivergedError("The model's logits are not finite. Train again with a lower lr.")
    return last


def pick(
    logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator
) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    if top_k is not None:
        lowest_kept = logits.topk(min(top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < lowest_kept, -math.inf)
    logits = (logits - logits.amax(-1, keepdim=True)).double() / temperature
    return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]

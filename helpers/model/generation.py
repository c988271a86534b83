"""Autoregressive generation: predict a byte, append it, repeat."""

import math
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from helpers.errors import (
    DivergedError,
    SettingError,
    as_float,
    at_least,
    explain_out_of_memory,
    printable,
)
from helpers.model.gpt import GPT, HoldsGPT, as_gpt
from helpers.randomness import seeded_generator

MOST_PROMPTS = MOST_NEW_TOKENS = 100_000


def generate(
    model: GPT | HoldsGPT,
    prompts: Iterable[str],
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
    model, prompts = as_gpt(model), as_texts("prompts", prompts)
    temperature = as_float("temperature", temperature)
    at_least("max_new_tokens", max_new_tokens, 0, up_to=MOST_NEW_TOKENS)
    if top_k is not None:
        top_k = at_least("top_k", top_k, 1)
    if not 0 <= temperature < math.inf:
        raise SettingError(f"temperature is {temperature!r}. Give 0 for greedy, or more to sample.")

    rows = [list(prompt.encode()) for prompt in prompts]
    generator = seeded_generator(seed)
    with model.evaluating(), explain_out_of_memory("generating", "Give fewer prompts at once."):
        for _ in range(max_new_tokens if rows else 0):
            chosen = pick(next_logits(model, rows), temperature, top_k, generator)
            for row, token in zip(rows, chosen.tolist(), strict=True):
                row.append(token)
    return [bytes(row).decode(errors="replace") for row in rows]


def as_texts(name: str, texts: Iterable[str]) -> list[str]:
    """A list, because a generator can be read only once."""
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise SettingError(f"{name} is one {type(texts).__name__}. Give a list of strings.")
    texts = list(islice(texts, MOST_PROMPTS + 1))
    at_least(f"The number of {name}", len(texts), 0, up_to=MOST_PROMPTS)
    if not all(isinstance(text, str) and text for text in texts):
        raise SettingError(f"One of the {name} is empty, or not text. Give at least one character.")
    if any(printable(text) != text for text in texts):
        raise SettingError(f"One of the {name} holds half a character. Decode it as UTF-8 first.")
    return texts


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

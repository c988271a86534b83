"""A task whose right answer is known: write seven letters backwards, `gcaehbd>dbheacg`.

The letters are random, so the previous byte says nothing of the next, and no bigram table can do
better than chance. The model has to look back, which takes attention.
"""

import numpy as np

from helpers.data.batches import Data
from helpers.errors import SettingError, at_least

ALPHABET = "abcdefghijklmnop"
LETTERS = 7
LINE = 2 * LETTERS + 2  # with ">" and the newline: 16 bytes, so lines tile every context


def reversal_task(lines: int = 20_000, seed: int = 0) -> Data:
    """No line occurs twice, so the validation tenth holds prompts that training never sees."""
    base = len(ALPHABET)
    lines, seed = at_least("lines", lines, 200, up_to=10**7), at_least("seed", seed, 0)
    numbers = np.random.default_rng(seed).choice(base**LETTERS, lines, replace=False)
    digits = numbers[:, None] // base ** np.arange(LETTERS) % base
    words = ("".join(ALPHABET[digit] for digit in row) for row in digits.tolist())
    text = "".join(f"{word}>{word[::-1]}\n" for word in words)
    return Data.from_text(text, "reversal task", stride=LINE)


def held_out_prompts(task: Data, count: int = 256) -> tuple[list[str], list[str]]:
    """Prompts such as "gcaehbd>" from the validation lines, and the right answer to each."""
    at_least("count", count, 1)
    if task.stride != LINE:
        raise SettingError(f"{task.name} has no known answers. Use reversal_task().")
    lines = task.val.numpy().tobytes().decode().splitlines()
    if count > len(lines):
        raise SettingError(f"Only {len(lines)} prompts are held out. Ask for that many or fewer.")
    cut = LETTERS + 1
    return [line[:cut] for line in lines[:count]], [line[cut:] for line in lines[:count]]

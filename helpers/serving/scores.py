"""Is a serving precision good enough? Its score, against limits that its owner sets."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from helpers.errors import SettingError, at_least
from helpers.shipping.tally import Score, Tally, measure, real_tokens


def score(
    reference: Tensor, candidate: Tensor, tokens: Tensor, mask: Tensor | None = None
) -> Score:
    """Compare any two models' logits [sequences, length, vocabulary] on the same `tokens`.

    `mask` is the attention mask. Where it is 0, a position is neither scored nor predicted.
    """
    if tokens.dim() != 2 or not reference.shape[:-1] == candidate.shape[:-1] == tokens.shape:
        raise SettingError(
            f"The logits have shapes {list(reference.shape)} and {list(candidate.shape)}, and the "
            f"tokens {list(tokens.shape)}. Run both models on the same [sequences, length] tokens."
        )
    at_least("The number of sequences", tokens.shape[0], 2)
    at_least("The length of a sequence", tokens.shape[1], 2)
    real, tally = real_tokens(mask, tokens), Tally()
    targets = F.pad(tokens.cpu().long().where(real, -100)[:, 1:], (0, 1), value=-100)
    for sequence in zip(reference, candidate, targets, real, strict=True):
        tally.add(measure(*sequence))
    return tally.score()


@dataclass(frozen=True)
class Limits:
    """How much change a product can bear. There are no defaults, because only its owner knows."""

    rise: float  # at most
    kl: float  # at most
    top1: float  # at least

    def __post_init__(self) -> None:
        numbers = all(isinstance(value, int | float) for value in vars(self).values())
        if not (numbers and self.rise >= 0 and self.kl >= 0 and 0 <= self.top1 <= 1):
            raise SettingError(f"{self}: give rise and kl from 0 up, and top1 from 0 to 1.")


@dataclass(frozen=True)
class Acceptance:
    """True only for a pass, so that `assert accept(...)` refuses what it cannot vouch for."""

    outcome: str  # "pass", "fail", or "unsure", which more text may settle
    reasons: tuple[str, ...] = ()  # the measures that failed, or else those in doubt

    def __bool__(self) -> bool:
        return self.outcome == "pass"

    def __str__(self) -> str:
        return f"{self.outcome} ({', '.join(self.reasons)})" if self.reasons else self.outcome


def accept(result: Score, limits: Limits) -> Acceptance:
    """Pass if every measure is two standard errors inside its limit; fail if one is as far out."""
    margins = {
        "perplexity": (limits.rise - result.rise, result.rise_error),
        "KL": (limits.kl - result.kl, result.kl_error),
        "top-1": (result.top1 - limits.top1, result.top1_error),
    }
    failed = [n for n, (room, error) in margins.items() if room == -math.inf or room < -2 * error]
    if failed:
        return Acceptance("fail", tuple(failed))
    doubts = [name for name, (room, error) in margins.items() if not room >= 2 * error]
    return Acceptance("unsure", tuple(doubts)) if doubts else Acceptance("pass")

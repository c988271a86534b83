"""How far a candidate's logits are from its reference's, summed one sequence at a time."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.analysis.validation import kl_divergence
from helpers.errors import SettingError

ROWS = 256  # positions whose probabilities are held at once, in FP32


@dataclass(frozen=True)
class Score:
    """A candidate against its reference. Each `*_error` is a standard error over sequences."""

    perplexity: float
    rise: float  # of perplexity: 0.01 is 1% above the reference's
    rise_error: float
    kl: float  # KL(reference || candidate), in nats a token
    kl_error: float
    top1: float  # the share of positions at which both rank the same token first
    top1_error: float


def measure(reference: Tensor, candidate: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Sums, and then counts, of the loss, its rise, KL and top-1 agreement over part of a sequence.

    The logits are [positions, vocabulary]. A target is the next token, or -100 if there is none.
    """
    total = torch.zeros(2, 4, dtype=torch.float64)
    for rows in mask.cpu().nonzero()[:, 0].split(ROWS) if mask.any() else ():
        ours = reference[rows].detach().float()
        theirs, right = candidate[rows].detach().to(ours), targets[rows].to(ours.device).long()
        kl = kl_divergence(ours, theirs).sum().item()
        before, after = (F.cross_entropy(x, right, reduction="sum").item() for x in (ours, theirs))
        same = (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
        known = (right != -100).sum().item()
        counts = [known, known, len(rows), len(rows)]
        total += total.new_tensor([[after, after - before, kl, same], counts])
    return total


class Tally:
    """Running sums over sequences, which take the same memory however many there are.

    Every token weighs the same in a mean. But neighbouring tokens share their fate, so the
    sequence is the unit that error bars count.
    """

    def __init__(self) -> None:
        self.sums = torch.zeros(6, 4, dtype=torch.float64)

    def add(self, sequence: Tensor) -> None:
        x, n = sequence  # as `measure` gives them
        self.sums += torch.stack([x, n, x * x, x * n, n * n, n.sign()])

    def score(self) -> Score:
        x, n, xx, xn, nn, sequences = self.sums
        if not n.all():
            raise SettingError(
                "There is no token to predict. Give sequences of two tokens or more, with a mask "
                "of 1 for each real token. An iterator can be read only once."
            )
        mean = x / n
        spread = (xx - 2 * mean * xn + mean**2 * nn).clamp(min=0)  # the sum of (x - mean * n)^2
        error = (spread * sequences / (sequences - 1)).sqrt() / n
        _, gap_error, kl_error, top1_error = error.where(sequences > 1, math.inf).tolist()
        (perplexity, ratio), (kl, top1) = mean[:2].exp().tolist(), mean[2:].tolist()
        return Score(perplexity, ratio - 1, ratio * gap_error, kl, kl_error, top1, top1_error)


def real_tokens(mask: object, tokens: Tensor) -> Tensor:
    """An attention mask as booleans on the CPU. With no mask, every token is real."""
    values = torch.ones(tokens.shape) if mask is None else torch.as_tensor(mask).cpu()
    if values.shape != tokens.shape or not ((values == 0) | (values == 1)).all():
        raise SettingError(
            f"The mask has shape {list(values.shape)}, and the tokens {list(tokens.shape)}. "
            "Give a 1 for each real token, and a 0 for each that is padding."
        )
    return values.bool()

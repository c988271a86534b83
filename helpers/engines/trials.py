"""A trial runs an engine's kernels once, on a small input, to see whether they work here."""

from dataclasses import dataclass

import torch

# A trial only has to tell rounding from garbage: four bits cost about 0.2, and zeros score 1.
TRIAL_TOLERANCE = 0.4


@dataclass(frozen=True)
class Trial:
    """Whether something ran when tried, and if not, why. True when it did."""

    ok: bool
    reason: str = ""

    def __bool__(self) -> bool:
        return self.ok


def judge(results: list[torch.Tensor], expected: list[torch.Tensor]) -> Trial:
    """A kernel that runs without an error can still be wrong, so compare with FP32."""
    for result, exact in zip(results, expected, strict=True):
        error = float((result.detach().float().cpu() - exact).norm() / exact.norm())
        if not error < TRIAL_TOLERANCE:  # written so that NaN fails
            return Trial(False, f"it ran, but the result is wrong (relative error {error:.2g})")
    return Trial(True)

"""`fine_tuning` for ten times as many steps: does a gap open with time?"""

from collections.abc import Iterable
from typing import Any

from benchmarks.experiments.fine_tuning import CASES, Setting, on_torch_source

SETTINGS = {"1,000 steps at 2e-5": Setting(1000, 2e-5)}


def measure(cases: Iterable[str] = CASES) -> dict[str, Any]:
    return on_torch_source(SETTINGS, cases)

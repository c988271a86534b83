"""`fine_tuning` again, on a model and a text that played no part in choosing the recipe."""

from collections.abc import Iterable
from typing import Any

from benchmarks.experiments.convergence import shakespeare
from benchmarks.experiments.fine_tuning import CASES, Setting, paired_runs

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = {"60 steps at 2e-5": Setting(60, 2e-5)}  # the text is too short for many more


def measure(cases: Iterable[str] = CASES) -> dict[str, Any]:
    data = shakespeare()
    texts = [part.numpy().tobytes().decode() for part in (data.train, data.val)]
    return {"text": data.name, **paired_runs(MODEL, texts, SETTINGS, cases, jobs=5)}

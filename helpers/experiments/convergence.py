"""Does FP8 learn as well as BF16? `mini` on Tiny Shakespeare, over paired seeds."""

import statistics
from collections.abc import Iterable
from typing import Any

from helpers import corpus
from helpers.data import Data
from helpers.errors import UnavailableError, one_of
from helpers.training import train

SIZE, STEPS, SEEDS = "mini", 2000, (0, 1, 2)
CASES: dict[str, dict[str, Any]] = {
    "bf16-te": {"precision": "bf16", "engine": "te"},
    "fp8-te": {"precision": "fp8", "engine": "te"},
    "fp8-fused": {"precision": "fp8", "engine": "fused"},
    "fp8-fused-lean": {"precision": "fp8", "engine": "fused", "optimizer": "adamw-8bit"},
}


def shakespeare() -> Data:
    data = corpus.course_text()
    if data.name != corpus.NAME:
        raise UnavailableError(
            f"This experiment needs {corpus.NAME}. Go online, or point FP8_COURSE_TEXT at a copy."
        )
    return data


def paired_runs(data: Data, cases: dict[str, dict[str, Any]], steps: int) -> dict[str, Any]:
    rows = []
    for seed in SEEDS:
        for case, settings in cases.items():
            run = train(data, size=SIZE, steps=steps, seed=seed, eval_every=200, **settings)
            means = [statistics.mean(run.losses[i : i + 20]) for i in range(0, steps, 20)]
            rows.append(
                {
                    "case": case,
                    "precision": run.precision,
                    "engine": run.engine,
                    "seed": seed,
                    "peak_mib": round(run.peak_mib or 0, 1),
                    "val_steps": list(run.val_losses),
                    "val_losses": [round(loss, 5) for loss in run.val_losses.values()],
                    "losses": [round(loss, 4) for loss in means],
                }
            )
    return {"size": SIZE, "steps": steps, "text": data.name, "rows": rows}


def measure(cases: Iterable[str] = CASES) -> dict[str, Any]:
    chosen = {case: CASES[one_of("case", case, CASES)] for case in cases}
    return paired_runs(shakespeare(), chosen, STEPS)

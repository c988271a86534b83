"""What do four bits cost, and which remedies matter? `mini` on Tiny Shakespeare, paired seeds.

Every case keeps activations and attention in BF16, and multiplies on BF16 tensor cores. The
baseline is plain PyTorch. The others differ from it only in rounding the matmuls' operands first.
"""

import statistics
from dataclasses import replace
from typing import Any

from helpers.data import Data
from helpers.experiments.convergence import shakespeare
from helpers.recipes import RECIPES
from helpers.run import Run
from helpers.training import train

SIZE, STEPS, SEEDS = "mini", 700, (0, 1, 2)
EVAL_EVERY, LOSS_WINDOW = 100, 20


def emulated(name: str, **changes: Any) -> dict[str, Any]:
    recipe = replace(RECIPES[name], fast=True, **changes)
    return {"precision": recipe.precision, "engine": "emulated", "recipe": recipe}


CASES: dict[str, dict[str, Any]] = {
    "bf16": {"precision": "bf16", "engine": "torch"},
    "fp8": emulated("current"),  # scaled as naive FP4 is, so that only the bits differ
    "naive-fp4": emulated("naive-fp4"),
    "mxfp4": emulated("mxfp4"),
    "nvfp4": emulated("nvfp4"),
    "no-stochastic": emulated("nvfp4", stochastic=False),
    "no-hadamard": emulated("nvfp4", hadamard=False),
    "no-square": emulated("nvfp4", square=False),
    "no-bf16-block": emulated("nvfp4", bf16_share=0.0),
}


def row(case: str, run: Run) -> dict[str, Any]:
    starts = range(0, len(run.losses), LOSS_WINDOW)
    return {
        "case": case,
        "precision": run.precision,
        "engine": run.engine,
        "seed": run.seed,
        "step_ms": round(run.step_ms, 3),
        "val_steps": list(run.val_losses),
        "val_losses": [round(loss, 5) for loss in run.val_losses.values()],
        "losses": [round(statistics.mean(run.losses[i : i + LOSS_WINDOW]), 4) for i in starts],
    }


def run_case(data: Data, case: str, seed: int, steps: int) -> dict[str, Any]:
    run = train(data, size=SIZE, steps=steps, seed=seed, eval_every=EVAL_EVERY, **CASES[case])
    return row(case, run)


def measure() -> dict[str, Any]:
    data = shakespeare()
    rows = [run_case(data, case, seed, STEPS) for seed in SEEDS for case in CASES]
    return {"size": SIZE, "steps": STEPS, "text": data.name, "rows": rows}

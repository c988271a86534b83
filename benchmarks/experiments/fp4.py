"""What do four bits cost, and which remedies matter? `mini` on Tiny Shakespeare, paired seeds.

Every case keeps activations and attention in BF16, and multiplies on BF16 tensor cores. The
baseline is plain PyTorch. The others differ from it only in rounding the matmuls' operands first.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from benchmarks.experiments.convergence import paired_runs
from helpers.numerics.recipes import RECIPES

STEPS = 700


def emulated(name: str, **changes: Any) -> dict[str, Any]:
    recipe = replace(RECIPES[name], compiled=True, **changes)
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
    "blocks-only": emulated("nvfp4", stochastic=False, hadamard=False, square=False, bf16_share=0),
}


def measure(cases: Iterable[str] = CASES) -> dict[str, Any]:
    return paired_runs(CASES, cases, STEPS, eval_every=100)

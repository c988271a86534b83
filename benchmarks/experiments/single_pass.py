"""Is FP8's loss within a quarter of a percent of BF16's? `mini` reads 52 MB of code, once.

No byte is trained on twice, so a run cannot memorize its text, and needs no dropout.
"""

import importlib
import multiprocessing
import random
import statistics
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.experiments.convergence import CASES as SETTINGS
from helpers.analysis.validation import half_interval, twin
from helpers.data.batches import Batch, Data, windows
from helpers.errors import SettingError, one_of
from helpers.recorded import Result
from helpers.sizes import Size, get_size
from helpers.training.loop import evaluate, train

PACKAGES = ("numpy", "scipy", "sympy", "torch")  # the course installs them all
SIZE, STEPS = get_size("mini", dropout=0.0), 3200
# Fixed before the runs. In a trial with two other seeds, the gaps had a standard deviation of
# about 0.3%, which ten seeds turn into a 95% interval of ±0.2%.
SEEDS = range(10)
CASES = ("bf16-te", "fp8-te", "fp8-fused")
WINDOW = 100  # steps whose training losses are averaged


class OnePass(Data):
    """Its training windows never overlap, and each seed takes them in an order of its own."""

    def batch(self, size: str | Size, step: int = 0, seed: int = 0) -> Batch:
        size = get_size(size)
        order = shuffled((len(self.train) - 1) // size.context, seed)
        chosen = order[step * size.batch : (step + 1) * size.batch]
        if len(chosen) < size.batch:
            raise SettingError(f"{self.name} runs out after {step} steps. Use more text.")
        return windows(self.train, chosen * size.context, size.context)

    def val_batches(self, size: str | Size, limit: int = 128) -> Iterator[Batch]:
        """The usual eight batches would add more noise than the gap that we are looking for."""
        return super().val_batches(size, limit)


@cache
def shuffled(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


@cache
def python_source() -> Data:
    """The packages' distinct files in a random order, so that whole files are held out."""
    modules = [importlib.import_module(name) for name in PACKAGES]
    files = [file for m in modules for file in sorted(Path(m.__path__[0]).rglob("*.py"))]
    texts = list(dict.fromkeys(file.read_text(encoding="utf-8") for file in files))
    random.Random(0).shuffle(texts)
    names = ", ".join(f"{module.__name__} {module.__version__}" for module in modules)
    return OnePass.from_text("".join(texts), f"The Python source of {names}")


def train_one(case: str, seed: int) -> dict[str, Any]:
    text = python_source()
    settings: dict[str, Any] = {"size": SIZE, "steps": STEPS, "seed": seed, "eval_every": STEPS}
    run = train(text, **settings, **SETTINGS[case], progress=False)
    scores = {"loss": run.val_loss, "loss_in_bf16": evaluate(twin(run, "bf16", "torch"), text)}
    print(f"{case}, seed {seed}: {scores}", flush=True)
    means = [statistics.mean(run.losses[i : i + WINDOW]) for i in range(0, STEPS, WINDOW)]
    row = {"case": case, "seed": seed} | {key: round(loss, 5) for key, loss in scores.items()}
    return row | {"losses": [round(loss, 4) for loss in means]}


def measure(cases: Iterable[str] = CASES) -> dict[str, Any]:
    """Three runs share the GPU, so that it is busy while one of them starts or is scored."""
    chosen, text = [one_of("case", case, CASES) for case in cases], python_source()
    runs = [(case, seed) for seed in SEEDS for case in chosen]
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(train_one, *zip(*runs, strict=True)))
    about = {"size": SIZE.name, "steps": STEPS, "bytes": STEPS * SIZE.tokens, "window": WINDOW}
    return about | {"text": text.name, "digest": text.digest, "rows": rows}


def gaps(result: Result) -> pd.DataFrame:
    """By how much each case's held-out loss exceeds that of the BF16 run with the same seed."""
    runs, rows = pd.DataFrame(result["rows"]).set_index(["case", "seed"]).sort_index(), []
    for case in runs.index.unique("case"):
        scores = {"BF16": "loss"} if case == CASES[0] else {"FP8": "loss", "BF16": "loss_in_bf16"}
        for scored, key in scores.items():
            own = runs[key][case] / runs[key][CASES[0]] - 1
            mean = runs[key][case].mean()
            rows.append([case, scored, len(own), mean, own.mean(), half_interval(own)])
    return pd.DataFrame(rows, columns=["case", "scored", "seeds", "loss", "gap", "margin"])

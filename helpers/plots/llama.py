"""Figures and tables for fine-tuning a Llama."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from helpers.benchmark.cases import LLAMA_CASES, LLAMA_SIZES
from helpers.experiments.llama_convergence import gaps_to_baseline
from helpers.plots import COLORS, benchmark, table
from helpers.plots.training import intervals
from helpers.recorded import Result

SIZES = {
    "llama-1b": "1B\n16k tokens",
    "llama-1b-short": "1B\n4k tokens",
    "llama-8b": "8B\n4k tokens",
    "llama-8b-lora": "8B, LoRA\n4k tokens",
}


def headline(result: Result) -> Figure:
    return benchmark.memory_and_speed(result, SIZES, benchmark.BARS, "A Llama fine-tuning step")


def every_case(result: Result) -> None:
    cells: dict[str, dict[str, str]] = {size: {} for size in LLAMA_SIZES}
    for row in result["rows"]:
        if row["size"] in cells:
            measured = row["status"] == "ok"
            text = f"{row['speedup']:.2f}×, {row['memory_change']:+.0%}" if measured else ""
            cells[row["size"]][row["case"]] = text.replace("-", "−") or row["status"]
    frame = pd.DataFrame(cells).reindex(LLAMA_CASES).dropna(how="all")
    table(frame, f"Speed and change in peak memory against the baseline, {result.label}")


def outliers(inputs: Sequence[Tensor], name: str) -> None:
    """Each layer's largest input, as a multiple of its median, in the first token and the rest."""
    _, axes = plt.subplots(figsize=(8, 3.2))
    for label, tokens, line in (
        ("first token", slice(1), "o-"),
        ("the others", slice(1, None), "s:"),
    ):
        ratios = [(x[tokens].abs().max() / x.abs().median()).item() for x in inputs]
        axes.plot(ratios, line, markersize=4, label=label)
    axes.set(yscale="log", xlabel="layer", ylabel="largest value ÷ the layer's median")
    axes.set_title(f"The input of the down projection, in {name}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()


def losses(curves: Mapping[str, Sequence[float]], title: str) -> None:
    _, axes = plt.subplots(figsize=(7, 2.8))
    for (label, curve), line in zip(curves.items(), ["o-", "s--"], strict=False):
        axes.plot(range(1, len(curve) + 1), curve, line, color=COLORS["fp8"], label=label)
    axes.set(xlabel="step", ylabel="training loss (nats a token)", title=title, ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    plt.show()


def gaps(fine_tuning: Result, from_scratch: Result) -> None:
    """Each case's gap in held-out loss: its seeds, their mean, and its 95% interval."""
    frame = gaps_to_baseline(fine_tuning, from_scratch)
    groups = frame.groupby("experiment", sort=False)
    heights = [len(rows) + 0.4 for _, rows in groups]
    figure, panels = plt.subplots(len(groups), sharex=True, figsize=(8, 6), height_ratios=heights)
    for axes, (title, rows) in zip(panels, groups, strict=True):
        labels = [f"keep_head={value!r}".replace("'", '"') for value in rows.keep_head]
        intervals(axes, dict(zip(labels, rows.seeds, strict=True)))
        axes.set_title(title)
    axes.set_xlabel("held-out loss above the plain run's: the seeds, their mean, its 95% interval")
    figure.suptitle(f"SmolLM2: emulated, {fine_tuning.label}\nSmall Llama: {from_scratch.label}")
    plt.show()

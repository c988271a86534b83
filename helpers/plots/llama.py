"""Figures and tables for fine-tuning a Llama."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from helpers.benchmark.cases import LLAMA_CASES, LLAMA_SIZES
from helpers.plots import COLORS, NEUTRALS, benchmark, show, table
from helpers.recorded import Result
from helpers.recorded.gaps import fine_tuning_gaps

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
    show()


def losses(curves: Mapping[str, Sequence[float]], title: str) -> None:
    _, axes = plt.subplots(figsize=(7, 2.8))
    for (label, curve), line in zip(curves.items(), ["o-", "s--"], strict=False):
        axes.plot(range(1, len(curve) + 1), curve, line, color=COLORS["fp8"], label=label)
    axes.set(xlabel="step", ylabel="training loss (nats a token)", title=title, ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    show()


def gaps(result: Result) -> None:
    """Each fine-tune's gap in held-out loss as it was saved, beside torchao's and FP32's."""
    saved = fine_tuning_gaps(result)["saved"]
    _, axes = plt.subplots(figsize=(8, 3.4))
    settings = list(saved.index.unique("setting"))
    for case, label, marker, color, shift in [
        ("fp8-fused", "fused FP8", "o", COLORS["fp8"], -0.18),
        ("fp8-torchao", "torchao's FP8", "s", NEUTRALS[3], 0),
        ("fp32", "FP32", "D", COLORS["fp32"], 0.18),
    ]:
        own = saved.xs(case, level="case")
        rows = [settings.index(setting) + shift for setting, _ in own.index]
        axes.plot(own, rows, marker, color=color, alpha=0.8, label=label)
    axes.axvline(0, color=COLORS["bf16"], label="BF16")
    axes.set_yticks(range(len(settings)), settings)
    axes.set_ylim(len(settings) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.set_xlabel("the saved model's held-out loss above BF16's, one point for each seed")
    axes.set_title(f"A fine-tune in FP8 ends close to BF16\nSmolLM2, {result.label}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    show()

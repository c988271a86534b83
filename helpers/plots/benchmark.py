"""Figures of memory and speed, from the benchmark's rows."""

from collections.abc import Mapping
from itertools import cycle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.ticker import NullLocator

from helpers.benchmark.cases import GPT_SIZES
from helpers.plots import COLORS, KERNEL_COLORS, NEUTRALS, show
from helpers.recorded import Result


def by_size_and_case(benchmark: Result) -> pd.DataFrame:
    return pd.DataFrame(benchmark["rows"]).set_index(["size", "case"])


def savings(benchmark: Result, case: str, against: Mapping[str, str], title: str) -> None:
    """The share of peak memory that `case` saves on each GPT, with a panel for each rival."""
    rows = by_size_and_case(benchmark)
    peaks = rows.peak_mib.unstack().loc[list(GPT_SIZES)]
    names = [f"{size}, width {rows.width[size, case]:.0f}" for size in GPT_SIZES]
    figure, panels = plt.subplots(1, len(against), figsize=(8, 3), sharex=True, sharey=True)
    for axes, (rival, heading) in zip(panels, against.items(), strict=True):
        bars = axes.barh(names, 100 * (1 - peaks[case] / peaks[rival]), color=COLORS["fp8"])
        axes.bar_label(bars, fmt="{:.0f}%", label_type="center", color="white", weight="bold")
        axes.axvline(30, color="black", linestyle="--", linewidth=1)
        axes.set(title=heading, xlabel="peak memory saved (%)")
    panels[0].invert_yaxis()
    figure.suptitle(f"{title}\n{benchmark.label}")
    show()


def stacked(bars: Mapping[str, Mapping[str, float]], unit: str, title: str) -> None:
    """One horizontal bar per key, divided into its parts, with its total at the end."""
    frame = pd.DataFrame(bars).T.fillna(0)
    frame = frame.loc[:, frame.any()]
    _, axes = plt.subplots(figsize=(8.5, 1.5 + 0.5 * len(frame)))
    left, widest = np.zeros(len(frame)), frame.sum(axis=1).max()
    for part, spare in zip(frame, [*NEUTRALS, "#444444"], strict=False):
        color = KERNEL_COLORS.get(part, spare)
        drawn = axes.barh(frame.index, frame[part], left=left, label=part, color=color, ec="white")
        labels = [f"{value:.1f}" if value > 0.04 * widest else "" for value in frame[part]]
        axes.bar_label(drawn, labels, label_type="center", color="white", fontsize=9)
        left = left + frame[part].to_numpy()
    for place, total in enumerate(left):
        axes.text(total + 0.01 * widest, place, f"{total:.1f}", va="center")
    axes.invert_yaxis()
    axes.set(xlabel=unit, xlim=(0, 1.12 * widest), title=title)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    show()


def memory_steps(benchmark: Result, size: str, steps: Mapping[str, str], title: str) -> None:
    """Peak memory, a case to a row, with the change from the row above."""
    peaks = by_size_and_case(benchmark).loc[size].peak_mib[list(steps)] / 1024
    _, axes = plt.subplots(figsize=(8.5, 3.3))
    colors = [COLORS[case.split("-")[0]] for case in steps]
    bars = axes.barh(list(steps.values()), peaks, color=colors)
    changes = ["", *(f"  ({v:+.0%})".replace("-", "−") for v in peaks.pct_change().iloc[1:])]
    axes.bar_label(bars, [f"{v:.1f}{c}" for v, c in zip(peaks, changes, strict=True)], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set(xlabel="peak GiB allocated (change from the row above)")
    plt.suptitle(f"{title}\nSize {size}, {benchmark.label}")
    show()


def break_even(benchmark: Result, cases: Mapping[str, str], title: str) -> None:
    """A whole step's speed against the model's width. `cases` gives each line its name."""
    figure, axes = plt.subplots(figsize=(7.5, 3.8))
    rows = pd.DataFrame([row for row in benchmark["rows"] if row["size"] in GPT_SIZES])
    widths = sorted(set(rows.width))
    for (case, name), line in zip(cases.items(), cycle(["o-", "s--", "^:"])):
        chosen = rows[rows.case == case].sort_values("width")
        fill = COLORS["fp8"] if case == "fp8-fused" else "white"
        axes.plot(chosen.width, chosen.speedup, line, color=COLORS["fp8"], mfc=fill, label=name)
    axes.axhline(1, color=COLORS["bf16"], label="compiled BF16")
    axes.axhspan(0, 1, color="black", alpha=0.06, lw=0)
    axes.text(0.98, 0.04, "FP8 is slower than BF16", transform=axes.transAxes, ha="right")
    axes.set(xscale="log", xlabel="model width", ylabel="steps per second ÷ BF16's")
    axes.set(ylim=(0.8 * rows.speedup[rows.case.isin(cases)].min(), None))
    axes.set_xticks(widths, map(str, widths))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=3)
    figure.suptitle(f"{title}\n{benchmark.label}")
    show()


def layer_times(layers: pd.DataFrame, title: str) -> None:
    """An FP8 layer's matmuls and casts, as a share of BF16's time. `layers` is indexed by width."""
    figure, axes = plt.subplots(figsize=(7.5, 3.8))
    widths = layers.index.astype(str)
    matmuls, casts = (100 * layers[part] / layers.bf16_ms for part in ("fp8_ms", "casts_ms"))
    bars = axes.bar(widths, matmuls, color=KERNEL_COLORS["matmul"], label="FP8 matmuls")
    axes.bar_label(bars, fmt="{:.0f}%", label_type="center", color="white", weight="bold")
    axes.bar(widths, casts, bottom=matmuls, color=COLORS["fp8"], label="casts")
    axes.axhline(100, color=COLORS["bf16"], label="BF16 matmuls")
    axes.set(xlabel="model width", ylabel="time (% of BF16's); lower is better")
    axes.legend(loc="upper right")
    figure.suptitle(title)
    show()

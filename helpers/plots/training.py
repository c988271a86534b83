"""Figures and tables for notebook 05. Runs are rows, laid out as in the recorded results."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from helpers.analysis.diagnostics import ScaleTrace
from helpers.analysis.validation import half_interval
from helpers.numerics.formats import FORMATS
from helpers.plots import BROKEN, COLORS, NEUTRALS, show

Row = Mapping[str, Any]
LOSS = "loss (nats per byte)"
STYLES = {"bf16": "-", "fp8": "--"}  # the curves overlap, so one must show through the other


def paired(rows: Sequence[Row], title: str) -> None:
    """Validation curves; and each seed's FP8 gap, over the widest gap between BF16's seeds."""
    steps = np.array(rows[0]["val_steps"])
    curves = {
        precision: {row["seed"]: row["val_losses"] for row in rows if row["precision"] == precision}
        for precision in STYLES
    }
    bf16, fp8 = (np.array([curves[p][seed] for seed in sorted(curves["bf16"])]) for p in STYLES)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3.7))
    for precision, losses in ("bf16", bf16), ("fp8", fp8):
        engine = next(row["engine"] for row in rows if row["precision"] == precision)
        lines = left.plot(steps, losses.T, STYLES[precision], color=COLORS[precision], lw=1.1)
        lines[0].set_label(f"{precision} · {engine}, {len(losses)} seeds")
    left.set(title="Validation loss", xlabel="step", ylabel=LOSS)
    left.legend()

    spread = 100 * (bf16.max(0) / bf16.min(0) - 1)
    band = right.fill_between(steps, -spread, spread, color=COLORS["bf16"], alpha=0.2, linewidth=0)
    band.set_label("± the widest gap between bf16 seeds")
    lines = right.plot(steps, 100 * (fp8 / bf16 - 1).T, ".-", color=COLORS["fp8"], lw=1, ms=4)
    lines[0].set_label("fp8 against bf16 with the same seed")
    right.axhline(0, color=COLORS["bf16"], linewidth=0.8)
    reach = 1.5 * max(map(abs, right.get_ylim()))
    right.set(title="The gap, beside the noise", xlabel="step", ylim=(-reach, reach))
    right.set_ylabel("difference in loss (%); up is worse")
    right.legend(loc="lower left")
    widest = np.abs(fp8 / bf16 - 1).max()
    figure.suptitle(f"Each FP8 curve stays within {widest:.2%} of its BF16 partner\n{title}")
    show()


def intervals(ax: Axes, gaps: Mapping[str, Sequence[float]]) -> None:
    """A row for each list of paired gaps: the gaps, their mean, and its 95% interval."""
    for label, own in gaps.items():
        mean, margin = np.mean(own), half_interval(own)
        ax.errorbar([mean], [label], xerr=margin, fmt="o", color=COLORS["fp8"], capsize=3)
        ax.plot(own, [label] * len(own), "|", color=NEUTRALS[4], markersize=11)
    ax.axvline(0, color=COLORS["bf16"])
    ax.set_ylim(len(gaps) - 0.5, -0.5)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=1))


def gaps(cases: Mapping[str, Sequence[float]], title: str) -> None:
    figure, ax = plt.subplots(figsize=(8, 1.3 + 0.5 * len(cases)))
    intervals(ax, cases)
    texts = [f"{np.mean(own):+.2%} ± {half_interval(own):.2%}" for own in cases.values()]
    ax.secondary_yaxis("right").set_ticks(range(len(cases)), texts)
    ax.set_xlabel("held-out loss above BF16's: each pair, their mean, its 95% interval")
    figure.suptitle(title)
    show()


def scale_history(trace: ScaleTrace, layer: str, label: str) -> None:
    """A layer's three tensors: each amax, under the ceiling that its scale sets."""
    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3.5), sharex=True)
    formats = {"input": "e4m3", "weight": "e4m3", "grad": "e5m2"}
    for ax, (role, name) in zip(axes, formats.items(), strict=True):
        amax, scale = trace.amax[f"{layer}.{role}"], trace.scale[f"{layer}.{role}"]
        ceiling = FORMATS[name].max / scale
        ax.plot(ceiling, color=NEUTRALS[0], linewidth=1.2, drawstyle="steps-mid")
        ax.plot(amax, color=COLORS[name], linewidth=1)
        ax.plot(amax[amax > 1.05 * ceiling], "x", color="black", markersize=4)
        ax.set(title=f"{role} ({name.upper()})", xlabel="step")
    axes[0].set_ylabel("magnitude")
    axes[-1].set_yscale("log")
    handles = [
        Line2D([], [], color=COLORS["e4m3"], label="amax, E4M3 tensor"),
        Line2D([], [], color=COLORS["e5m2"], label="amax, E5M2 tensor"),
        Line2D([], [], color=NEUTRALS[0], label="ceiling: format's maximum ÷ scale"),
        Line2D([], [], color="black", marker="x", linestyle="", label="over it by 5% or more"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    figure.suptitle(f"Each scale follows its own tensor, with a delay\n{layer}; {label}")
    show()


def cast_maps(cases: Mapping[str, pd.DataFrame], title: str) -> None:
    """Underflow by role, as a mean over the layers, for each table from `cast_losses`."""
    roles = {"input": "inputs", "weight": "weights", "grad": "gradients"}
    _, ax = plt.subplots(figsize=(7.5, 3.2))
    width = 0.8 / len(cases)
    for index, (case, casts) in enumerate(cases.items()):
        # A gradient of all zeros was lost in a later layer.
        lost = casts["underflow"].where(casts["amax"] > 0, 1.0)
        percent = 100 * lost.groupby(casts["role"]).mean()[list(roles)]
        places = np.arange(len(roles)) + (index + 0.5) * width - 0.4
        color = BROKEN if index else COLORS["fp8"]
        bars = ax.bar(places, percent, 0.95 * width, color=color, label=case)
        ax.bar_label(bars, ["<0.01%" if 0 < p < 0.01 else f"{p:.2f}%" for p in percent])
    ax.set_xticks(range(len(roles)), list(roles.values()))
    ax.set(title=title, ylabel="values lost to underflow (%)", ylim=(0, 110))
    ax.legend(loc="upper left")
    show()

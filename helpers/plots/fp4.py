"""Figures for notebook 09. Runs are rows, laid out as in `experiments.convergence`."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, NullFormatter
from torch import Tensor

from helpers.plots import BROKEN, COLORS, show

Row = Mapping[str, Any]
NAMES = {
    "bf16": "BF16",
    "fp8": "FP8",
    "naive-fp4": "naive FP4",
    "mxfp4": "MXFP4",
    "nvfp4": "NVFP4",
    "no-stochastic": "no stochastic rounding",
    "no-hadamard": "no rotation",
    "no-square": "no square weight blocks",
    "no-bf16-block": "no layers left in BF16",
    "blocks-only": "no remedy at all",
}
STYLES = {"naive-fp4": ":", "mxfp4": "-", "nvfp4": "--", "fp8": "-."}
TOKEN_ERROR = "error of the median token (%)"


def color_of(case: str) -> str:
    return BROKEN if case == "naive-fp4" else COLORS.get(case, COLORS["nvfp4"])


def curves(rows: Sequence[Row], title: str) -> None:
    """Each case's gap to BF16's validation loss, paired by seed and then averaged.

    If naive FP4 would flatten the other lines, they get a second panel.
    """
    losses = {
        case: np.array([row["val_losses"] for row in rows if row["case"] == case])
        for case in ("bf16", *STYLES)
    }
    gaps = {case: 100 * (losses[case] / losses["bf16"] - 1).mean(axis=0) for case in STYLES}
    panels = {"": list(STYLES)}
    if gaps["naive-fp4"].max() > 10:
        panels = {"Every run": list(STYLES), "Close-up, without naive FP4": list(STYLES)[1:]}
    figure, axes = plt.subplots(1, len(panels), figsize=(8.5, 3.7), squeeze=False)
    for ax, (heading, cases) in zip(axes[0], panels.items(), strict=True):
        for case in cases:
            label = f"{NAMES[case]}: {gaps[case][-1]:+.1f}%"
            ax.plot(rows[0]["val_steps"], gaps[case], STYLES[case], c=color_of(case), label=label)
        ax.axhline(0, color=COLORS["bf16"], linewidth=1, label="BF16", zorder=1)
        ax.set(title=heading, xlabel="step")
    axes[0, 0].set_ylabel("validation loss above BF16's (%)")
    handles, _ = axes[0, 0].get_legend_handles_labels()
    ax.legend(handles=handles, title="At the last step", loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(title, wrap=True)
    show()


def outliers(peaks: Mapping[str, float], x: Tensor, layer: str, title: str) -> None:
    """Each layer's amax over its RMS; and where, in one layer's input, the large values lie."""
    figure, (depth, channels, tokens) = plt.subplots(1, 3, figsize=(9.5, 3.3))
    for kind, marker in zip(("qkv", "proj", "fc1", "fc2"), "os^D", strict=True):
        values = [peak for name, peak in peaks.items() if name.endswith(kind)]
        depth.semilogy(values, marker=marker, markersize=3.5, linewidth=1, label=kind)
    depth.set(title="Every layer's input", xlabel="transformer block", ylabel="amax ÷ RMS")
    depth.axhline(24, color="black", linestyle="--", linewidth=1)
    depth.set_ylim(bottom=1)
    ticks = [tick for tick in (1, 10, 24, 100) if tick < depth.get_ylim()[1]]
    depth.set_yticks(ticks, map(str, ticks))
    depth.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    depth.legend(ncols=2, loc="lower center")
    for ax, name, dim in (channels, "channel", 0), (tokens, "token", 1):
        largest = x.abs().amax(dim).numpy()
        ax.vlines(range(len(largest)), 0, largest, color=COLORS["fp32"], linewidth=1)
        ax.set(title=f"{layer}, by {name}", xlabel=name, ylabel="amax", ylim=(0, None))
    figure.suptitle(title)
    show()


def layer_errors(
    errors: Mapping[str, Sequence[float]], peaks: Mapping[str, float], title: str
) -> None:
    """For each format, every layer's error against its amax over its RMS."""
    _, ax = plt.subplots()
    for (name, values), marker in zip(errors.items(), "so", strict=True):
        look = {"color": COLORS[name], "markersize": 4, "label": name.upper()}
        ax.semilogx(list(peaks.values()), 100 * np.array(values), marker, **look)
    ax.set(title=title, xlabel="amax ÷ RMS of a layer's input", ylabel=TOKEN_ERROR, ylim=(0, None))
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    show()


def block_errors(errors: pd.DataFrame, title: str) -> None:
    """Rows are block sizes; columns are the exact, OCP, rounded-up and E4M3 scales."""
    _, ax = plt.subplots()
    colors = [COLORS["fp32"], COLORS["mxfp4"], COLORS["mxfp4"], COLORS["nvfp4"]]
    for rule, color, style in zip(errors, colors, [".:", ".-", ".--", ".-"], strict=True):
        ax.plot(100 * errors[rule], style, color=color, label=rule)
    for name, size, column in ("MXFP4", 32, 1), ("NVFP4", 16, 3):
        point = size, 100 * errors.loc[size].iloc[column]
        ax.plot(*point, "o", color=colors[column], markersize=8)
        ax.annotate(name, point, xytext=(6, -13), textcoords="offset points")
    ax.set_xscale("log", base=2)
    ax.set_xticks(errors.index, map(str, errors.index))
    ax.set(title=title, xlabel="values per block", ylabel=TOKEN_ERROR, ylim=(0, None))
    ax.legend(title="scale", loc="center left", bbox_to_anchor=(1, 0.5))
    show()


def one_block(panels: Mapping[str, tuple[Tensor, Tensor]], title: str) -> None:
    """Each panel is a block's values, and what they round to."""
    figure, axes = plt.subplots(1, len(panels), figsize=(9.5, 3.2), sharey=True)
    for ax, (name, (exact, rounded)) in zip(axes, panels.items(), strict=True):
        ax.bar(range(len(exact)), exact.numpy(), color=COLORS["fp32"], alpha=0.45, label="exact")
        ax.plot(rounded.numpy(), "o", color=COLORS["nvfp4"], markersize=5, label="NVFP4")
        ax.axhline(0, color="black", linewidth=0.6)
        zeros = f"{int((rounded == 0).sum())} of {len(exact)} round to zero"
        ax.set(title=f"{name}: {zeros}", xlabel="place in the block", xticks=range(0, 16, 3))
    axes[0].set_ylabel("value")
    axes[-1].legend()
    figure.suptitle(title)
    show()


def averaging(errors: Mapping[str, Sequence[float]], title: str) -> None:
    """Each series is the error of the mean of 1, 2, 3... roundings."""
    _, ax = plt.subplots()
    for (name, values), style in zip(errors.items(), ["--", "-"], strict=True):
        counts = np.arange(1, len(values) + 1)
        ax.semilogx(counts, 100 * np.array(values), style, color=COLORS["nvfp4"], label=name)
    ticks = [2**power for power in range(len(counts).bit_length())]
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    ax.set(title=title, xlabel="roundings averaged", ylabel="error (%)", ylim=(0, None))
    ax.legend()
    show()


def gaps(formats: pd.DataFrame, remedies: pd.DataFrame, title: str) -> None:
    """Each remedy's gap to NVFP4, with its interval. A line shows where BF16 lies, for scale.

    Both frames have the columns "gap", "low" and "high". Those of `formats` are against BF16.
    """
    figure, ax = plt.subplots(figsize=(7.5, 3.5))
    bf16 = 100 * (1 / (1 + formats.gap["nvfp4"]) - 1)
    ax.axvline(bf16, color=COLORS["bf16"], linestyle="--")
    for place, (case, row) in enumerate(remedies.iterrows()):
        gap, low, high = 100 * row[["gap", "low", "high"]]
        color = color_of(str(case))
        ax.errorbar(gap, place, xerr=[[gap - low], [high - gap]], fmt="o", color=color, capsize=3)
    ax.axvline(0, color=COLORS["nvfp4"], linewidth=0.8)
    ax.set_yticks(range(len(remedies)), [NAMES[case] for case in remedies.index])
    ax.set_ylim(len(remedies) - 0.5, -0.5)
    ax.secondary_xaxis("top").set_xticks([bf16, 0], ["BF16", "NVFP4, all four remedies"])
    ax.set_xlabel("final loss against NVFP4's (%), with 95% intervals")
    figure.suptitle(title, wrap=True)
    show()

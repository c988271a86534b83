"""Pictures of scaling: where a scale puts a tensor, and how it follows one through time."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from helpers.numerics.formats import FORMATS
from helpers.plots import COLORS, NEUTRALS, show
from helpers.plots.formats import histogram
from helpers.recorded import Result


def slide(tensors: Mapping[str, tuple[Tensor, float, str]], title: str) -> None:
    """Each (tensor, scale, format) before and after scaling, over the format's range."""
    figure, axes = plt.subplots(len(tensors), figsize=(8, 1.5 * len(tensors) + 0.5), sharex=True)
    for ax, (label, (x, scale, name)) in zip(axes, tensors.items(), strict=True):
        fmt = FORMATS[name]
        for start in fmt.min_subnormal, fmt.min_normal:
            ax.axvspan(start, fmt.max, color=COLORS[name], alpha=0.1, lw=0)
        histogram(ax, x, (1e-10, 1e6), color=COLORS["fp32"], alpha=0.5)
        histogram(ax, x * scale, (1e-10, 1e6), color=COLORS[name], alpha=0.85)
        height = ax.get_ylim()[1]
        middle = x.abs().median().item()
        ends = (middle * scale, 1.05 * height), (middle, 1.05 * height)
        ax.annotate("", *ends, arrowprops={"arrowstyle": "->"})
        ax.text(middle * scale**0.5, 1.12 * height, f"× {scale:,.0f}", ha="center", size=9)
        ax.set(ylim=(0, 1.45 * height), title=f"{label}, into {name.upper()}")
    axes[-1].set_xlabel("magnitude (shaded: the format's range, paler where it is subnormal)")
    figure.suptitle(title)
    show()


def timelines(
    amaxes: Sequence[float], runs: Mapping[str, Sequence[tuple[float, float]]], title: str
) -> None:
    """For each run, the largest value that fits and the error, at every step."""
    size = (8.5, 4.2)
    figure, axes = plt.subplots(
        2, len(runs), figsize=size, sharex=True, sharey="row", squeeze=False
    )
    steps = np.arange(len(amaxes))
    for (top, bottom), (label, run) in zip(axes.T, runs.items(), strict=True):
        ceilings, errors = np.array(run).T
        top.step(
            steps,
            ceilings,
            where="mid",
            color=COLORS["e4m3"],
            label="largest value that fits, 448 ÷ scale",
        )
        top.plot(steps, amaxes, ".", color=COLORS["fp32"], ms=4, label="amax")
        clipped = np.where(amaxes > 2 * ceilings, amaxes, np.nan)
        top.plot(steps, clipped, "x", color="black", label="amax, more than twice too large")
        top.set(yscale="log", title=label)
        bottom.bar(steps, errors, 0.8, color=COLORS["e4m3"])
        bottom.set(xlabel="step", ylim=(0, 1.05))
        bottom.yaxis.set_major_formatter(PercentFormatter(1))
    axes[0, 0].set_ylabel("magnitude")
    axes[1, 0].set_ylabel("error, median token")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
    show()


def error_maps(x: Tensor, rounded: Mapping[str, Tensor], title: str) -> None:
    """The relative error of every element, with a ring around the largest one."""
    figure, axes = plt.subplots(1, len(rounded), figsize=(8.5, 2.9), sharey=True)
    row, column = divmod(int(x.abs().argmax()), x.shape[1])
    for ax, (label, values) in zip(axes, rounded.items(), strict=True):
        error = (values / x - 1).abs().nan_to_num().clamp(min=0.01)
        image = ax.imshow(
            error, norm=LogNorm(0.01, 1), cmap="Oranges", aspect="auto", interpolation="nearest"
        )
        ax.plot(column, row, "o", mfc="none", mec=COLORS["fp16"], mew=2, ms=11)
        ax.set(title=label, xlabel="channel", xticks=range(0, x.shape[1] + 1, 128))
    axes[0].set_ylabel("token")
    figure.colorbar(image, ax=axes, label="relative error", format=PercentFormatter(1, 0))
    figure.suptitle(title)
    show()


def over_te(ours: Mapping[str, Sequence[float]], result: Result) -> None:
    """Our scale for each role as a line, through Transformer Engine's as rings."""
    figure, axes = plt.subplots(1, len(ours), figsize=(8.5, 3.1))
    for ax, (role, scales) in zip(axes, ours.items(), strict=True):
        theirs = [row["scale"][role] for row in result["steps"]]
        color = COLORS["e5m2" if role == "grad" else "e4m3"]
        ax.plot(theirs, "o", mfc="none", mec=color, ms=5, label="Transformer Engine")
        ax.plot(scales, color=NEUTRALS[0], lw=1, drawstyle="steps-mid", label="our DelayedScaler")
        ax.set(title=role, xlabel="step")
        if max(theirs) > 10 * min(theirs):
            ax.set_yscale("log")
    axes[0].set_ylabel("scale for the next step")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(f"Our scaler chooses the same scales as te.Linear\n{result.label}")
    show()

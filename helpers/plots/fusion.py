"""Figures and tables for notebook 04. A result holds rows from `experiments.fusion.Bench`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import FancyBboxPatch, Patch, Rectangle

from helpers.analysis.measure import kind_of
from helpers.plots import COLORS, KERNEL_COLORS, NEUTRALS, show, table
from helpers.recorded import Result

Row = Mapping[str, Any]

# The parts of a bar of kernel time. The first kind of each gives it its colour.
PARTS = {
    "matmuls": ("matmul",),
    "norms, GELU and FP8 casts": ("GELU", "norm", "FP8 cast, transpose"),
    "attention and the rest": ("attention", "other", "optimizer"),
}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "uint8": "fp8"}


def saved_mib(row: Row, weights: bool = False) -> float:
    """Activations kept for the backward pass; or, with `weights`, copies of the weights."""
    return sum(tensor["bytes"] for tensor in row["saved"] if tensor["weight"] == weights) / 2**20


def find(result: Result, step: str, precision: str = "bf16") -> Row:
    return {(row["step"], row["precision"]): row for row in result["rows"]}[step, precision]


def caption(result: Result) -> str:
    batch, time, width = result["shape"]
    return f"One block of width {width}, {batch} × {time} tokens; {result.label}"


def heading(result: Result) -> str:
    return caption(result).replace("; ", "\n", 1)


def steps_table(result: Result, precision: str) -> None:
    """The PyTorch block, and then TE's blocks in one precision."""
    first, *rest = result["rows"]
    shown = [
        {
            "version": row["step"],
            "precision": row["precision"],
            "output error": row["output_error"],
            "gradient error": row["gradient_error"],
            "kernels": len(row["kernels"]),
        }
        for row in [first, *(row for row in rest if row["precision"] == precision)]
    ]
    table(shown, caption(result), {"output error": "{:.2%}", "gradient error": "{:.2%}"})


def label_rows(ax: Axes, rows: Sequence[Row]) -> None:
    ax.set_yticks(range(len(rows)), [f"{row['step']} · {row['precision']}" for row in rows])
    for label, row in zip(ax.get_yticklabels(), rows, strict=True):
        label.set_color(COLORS[row["precision"]])
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def key_rows(result: Result) -> list[Row]:
    """The baseline, and then FP8 without fusion and with it."""
    first, *rest = result["rows"]
    steps = "te.Linear", "te.LayerNormMLP"
    return [first, *(row for row in rest if row["precision"] == "fp8" and row["step"] in steps)]


def overview(result: Result) -> None:
    rows = result["rows"]
    figure, ax = plt.subplots(figsize=(7.5, 3.7))
    times, colors = [row["graph_ms"] for row in rows], [COLORS[row["precision"]] for row in rows]
    ax.bar_label(ax.barh(range(len(rows)), times, color=colors), fmt="{:.1f}", padding=3)
    ax.set_xlabel("GPU time of a forward and a backward pass (ms)")
    label_rows(ax, rows)
    figure.suptitle(f"The precision matters more than the module\n{heading(result)}")
    show()


def time_by_kind(result: Result) -> None:
    """The kernels' time, in the part that FP8 shortens, the part that fusion does, and the rest."""
    rows = key_rows(result)
    figure, ax = plt.subplots(figsize=(7.5, 3.2))
    starts = [0.0] * len(rows)
    for part, kinds in PARTS.items():
        times = [sum(us for k, us in row["kernels"] if kind_of(k) in kinds) / 1000 for row in rows]
        color = KERNEL_COLORS[kinds[0]]
        bars = ax.barh(range(len(rows)), times, 0.72, left=starts, color=color, label=part)
        ink = "white" if "GELU" in kinds else "black"
        ax.bar_label(bars, fmt="{:.1f}", label_type="center", color=ink)
        starts = [start + ms for start, ms in zip(starts, times, strict=True)]
    label_rows(ax, rows)
    ax.set_xlabel("kernel time, forward and backward (ms)")
    figure.legend(loc="outside lower center", ncols=len(PARTS))
    figure.suptitle(f"FP8 shortens the matmuls, and fusion shortens the casts\n{heading(result)}")
    show()


def saved(result: Result) -> None:
    """What is kept for the backward pass, by precision."""
    rows = key_rows(result)
    figure, ax = plt.subplots(figsize=(7.5, 1.8 + 0.4 * len(rows)))
    legend: dict[str, Patch] = {}
    for y, row in enumerate(rows):
        sizes: dict[tuple[bool, str], float] = defaultdict(float)
        for tensor in row["saved"]:
            sizes[tensor["weight"], DTYPES.get(tensor["dtype"], "fp32")] += tensor["bytes"] / 2**20
        start = 0.0
        for (weight, precision), mib in sorted(sizes.items()):
            if mib > saved_mib(row) / 100:  # the norms' statistics are too small to see
                color, alpha = COLORS[precision], 0.3 if weight else 1
                bar = ax.barh(y, mib, 0.72, left=start, color=color, alpha=alpha)
                ink = "black" if weight else "white"
                ax.bar_label(bar, fmt="{:.0f}", label_type="center", color=ink)
                legend[f"{precision} {'copies of weights' if weight else 'activations'}"] = bar[0]
                start += mib
        total = saved_mib(row) + saved_mib(row, weights=True)
        ax.annotate(
            f"{total:.0f} in all", (total, y), (4, 0), textcoords="offset points", va="center"
        )
    ax.margins(x=0.16)
    label_rows(ax, rows)
    ax.set_xlabel("saved for the backward pass (MiB)")
    figure.legend([*legend.values()], [*legend], loc="outside lower center", ncols=len(legend))
    freed, added = saved_mib(rows[0]) - saved_mib(rows[1]), saved_mib(rows[1], weights=True)
    point = f"FP8 frees {freed:.0f} MiB of activations, but adds {added:.0f} MiB of weight copies"
    figure.suptitle(f"{point}\n{heading(result)}")
    show()


# The MLP's forward pass: a kernel's name, or a tensor as (bytes / width, precision, its fate).
X, HIDDEN, OUT = (2, "bf16", "saved"), (8, "bf16", "saved"), (2, "bf16", "passing")
FLOWS: dict[str, tuple[str | tuple[int, str, str] | None, ...]] = {
    "FP8 with te.Linear: each cast is one more trip through memory": (
        *(X, "norm", OUT, "cast\namax", (1, "fp8", "saved"), "matmul", HIDDEN, "GELU"),
        *((8, "bf16", "passing"), "cast\namax", (4, "fp8", "saved"), "matmul", OUT),
    ),
    "FP8 with te.LayerNormMLP: two BF16 tensors are never written": (
        *(X, "norm + cast + amax", (2, "bf16", "gone"), None, (1, "fp8", "saved"), "matmul"),
        *(HIDDEN, "GELU + cast + amax", (8, "bf16", "gone"), None, (4, "fp8", "saved")),
        *("matmul", OUT),
    ),
}


def dataflow() -> None:
    """A drawing, not a measurement: which intermediates fusion removes, and which it leaves."""
    figure, axes = plt.subplots(len(FLOWS), figsize=(9, 4.6))
    for ax, (title, flow) in zip(axes, FLOWS.items(), strict=True):
        ax.set(title=title, xlim=(-0.5, 12.5), ylim=(-4.3, 10.2))
        ax.axis("off")
        ax.annotate("", (12.4, -2.2), (-0.4, -2.2), arrowprops={"arrowstyle": "->"}, zorder=0)
        for x, item in enumerate(flow):
            if isinstance(item, str):
                draw_kernel(ax, x, item)
            elif item is not None:
                draw_tensor(ax, x, *item)
    handles = [
        Patch(facecolor="#EEEEEE", edgecolor="#555555", label="kernel"),
        Patch(color=COLORS["bf16"], label="BF16, saved for backward"),
        Patch(color=COLORS["fp8"], label="FP8, saved for backward"),
        Patch(color=COLORS["bf16"], alpha=0.3, label="written, but not saved"),
        Patch(fill=False, edgecolor=COLORS["bf16"], linestyle="--", label="removed by fusion"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    figure.suptitle("Fusion removes two tensors from the MLP (numbers: bytes per value of x)")
    show()


def draw_kernel(ax: Axes, x: int, name: str) -> None:
    span = 2 if "+" in name else 0  # a fused kernel covers the two that it replaces
    box = FancyBboxPatch((x - 0.42, -3.7), span + 0.84, 3, "round,pad=0.06", mutation_aspect=5)
    box.set(facecolor="#EEEEEE", edgecolor="#555555", linewidth=1.8 if span else 0.8)
    ax.add_patch(box)
    ax.text(x + span / 2, -2.2, name, ha="center", va="center", fontsize=9, linespacing=0.95)


def draw_tensor(ax: Axes, x: int, size: int, precision: str, fate: str) -> None:
    color = COLORS[precision]
    bar = Rectangle((x - 0.27, 0), 0.54, size, color=color, alpha=0.3 if fate == "passing" else 1)
    if fate == "gone":
        bar.set(fill=False, linestyle="--")
    else:
        ax.plot([x, x], [-2.2, 0], color="#555555", linewidth=0.8, marker="o", ms=3, markevery=[0])
    ax.add_patch(bar)
    ax.text(x, size + 0.3, str(size), ha="center", va="bottom", fontsize=9, color=color)


def influence_maps(maps: Mapping[str, Sequence[Sequence[bool]]], label: str) -> None:
    figure, axes = plt.subplots(1, len(maps), figsize=(9, 3.3), sharey=True, squeeze=False)
    colors = ListedColormap(["#EEEEEE", NEUTRALS[1]])
    titles = {"bshd": 'attn_input_format="bshd"', "sbhd": 'the default, "sbhd"'}
    for ax, (layout, moved) in zip(axes[0], maps.items(), strict=True):
        ax.pcolormesh(moved, cmap=colors, vmin=0, vmax=1, edgecolor="white", linewidth=1)
        ax.plot(5.5, 2.5, "*", color="white", markersize=11)
        ax.set(xlabel="position in the sequence", ylim=(len(moved), 0), aspect=1)
        ax.set_title(titles[layout])
        ax.set_xticks([x + 0.5 for x in range(0, 16, 5)], [str(x) for x in range(0, 16, 5)])
        ax.set_yticks([y + 0.5 for y in range(len(moved))], [str(y) for y in range(len(moved))])
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    axes[0, 0].set_ylabel("sequence in the batch")
    point = "With the default layout, the starred token changes other sequences"
    figure.suptitle(f"{point}\nte.TransformerLayer in BF16; {label}")
    show()

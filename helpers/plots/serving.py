"""Pictures of serving: what quantizing costs in quality, and what it buys in time and money."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import StrMethodFormatter

from helpers import plots
from helpers.plots import COLORS, NEUTRALS, show
from helpers.recorded import Result
from helpers.serving.scores import Score

PLAIN = "{x:,g}"


def color(scheme: str) -> str:
    return COLORS[scheme.lower().replace("-", " ").split()[0]]


def dot(scheme: str) -> dict:
    """Hollow where one scale serves a whole tensor."""
    face = "white" if scheme.endswith("tensor") else color(scheme)
    return {"marker": "o", "ms": 5.5, "color": color(scheme), "mfc": face}


def damage(scores: Mapping[tuple[str, str], Score], floor: Score, title: str) -> None:
    """KL divergence by (part, scheme), with two standard errors. `floor` is BF16's own score."""
    parts = list(dict.fromkeys(part for part, _ in scores))
    figure, axes = plt.subplots(len(parts), figsize=(7.5, 1 + 1.3 * len(parts)), sharex=True)
    for ax, part in zip(np.atleast_1d(axes), parts, strict=True):
        own = {scheme: result for (key, scheme), result in scores.items() if key == part}
        for scheme, result in own.items():
            ax.errorbar([result.kl], [scheme], xerr=2 * result.kl_error, lw=1, **dot(scheme))
        line = ax.axvline(floor.kl, color=COLORS["bf16"], ls="--", lw=1, label="all in BF16")
        ax.set_title("KV cache" if part == "kv" else part.capitalize(), weight="bold")
        ax.set(xscale="log", ylim=(len(own) - 0.5, -0.5))
        ax.grid()
    kls = [max(result.kl, 1e-9) for result in (floor, *scores.values())]
    ax.set_xlim(min(kls) / 2, max(kls) * 2)
    ax.set_xlabel("KL divergence in nats a token (lower is better; bars: two standard errors)")
    figure.axes[-1].legend(handles=[line], loc="upper right", fontsize=10)
    figure.suptitle(title)
    show()


def score_table(scores: Mapping, title: str, **columns: Sequence) -> None:
    """A row for each score, and any further columns."""
    rows = {
        key: {
            "perplexity": f"{s.perplexity:.1f}",
            "its rise": f"{s.rise:+.1%} ± {2 * s.rise_error:.1%}",
            "KL (nats)": f"{s.kl:.2g} ± {2 * s.kl_error:.1g}",
            "top-1 agreement": f"{s.top1:.1%} ± {2 * s.top1_error:.1%}",
        }
        for key, s in scores.items()
    }
    plots.table(pd.DataFrame(rows).T.assign(**columns), title)


def sensitivity(scans: Mapping[str, pd.Series], title: str) -> None:
    """For each scheme, the KL divergence from quantizing one layer alone, by "blocks.2.fc2"."""
    size = 7.5, 1.2 + 1.7 * len(scans)
    figure, axes = plt.subplots(len(scans), figsize=size, sharex=True, squeeze=False)
    top = max(scan.max() for scan in scans.values())
    norm = LogNorm(top / 1000, top, clip=True)
    for ax, (scheme, scan) in zip(axes[:, 0], scans.items(), strict=True):
        kinds = list(dict.fromkeys(name.split(".")[-1] for name in scan.index))
        cells = scan.to_numpy().reshape(-1, len(kinds)).T
        image = ax.imshow(cells.clip(top / 1000), cmap="Purples", norm=norm, aspect="auto")
        for (y, x), share in np.ndenumerate(cells / cells.sum()):
            if share >= 0.05:
                ink = "white" if norm(cells[y, x]) > 0.6 else "black"
                ax.text(x, y, f"{share:.0%}", ha="center", va="center", color=ink)
        ax.set(title=scheme, xticks=range(cells.shape[1]))
        ax.set_yticks(range(len(kinds)), kinds)
    axes[-1, 0].set_xlabel("block (labels: a layer's share of the total, if 5% or more)")
    figure.colorbar(image, ax=axes[:, 0], label="KL (nats a token)", pad=0.02)
    figure.suptitle(title)
    show()


def roofline(times: pd.DataFrame, predicted: pd.DataFrame, result: Result) -> None:
    """Measured and predicted microseconds, by tokens (rows) and precision (columns)."""
    _, ax = plt.subplots(figsize=(7.5, 3.8))
    tokens, width = times.index.to_numpy(), result["width"]
    for name in times:
        ax.loglog(tokens, times[name], ls="", label=f"{name.upper()}, measured", **dot(name))
        ax.loglog(tokens, predicted[name], color=color(name), label=f"{name.upper()}, predicted")
    ridge = (predicted["bf16"].iloc[0] / predicted["bf16"].iloc[-1]) * tokens[-1]
    ax.axvspan(0.7, ridge, color="black", alpha=0.05, lw=0)
    for x, text in (ridge**0.5, "memory-bound"), ((ridge * tokens[-1]) ** 0.5, "compute-bound"):
        ax.text(x, 0.93, text, transform=ax.get_xaxis_transform(), ha="center", weight="bold")
    ax.set(xlabel="tokens in the matmul", ylabel="microseconds", xlim=(0.7, 1.5 * tokens[-1]))
    ax.set_title(f"The time of one {width} × {width} linear layer\n{result.label}")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(StrMethodFormatter(PLAIN))
    ax.legend(loc="center left", bbox_to_anchor=(0, 0.62), fontsize=10)
    show()


def memory(gb: Mapping[str, tuple[float, float]], room: Mapping[str, float], title: str) -> None:
    """The (weights, cache) gigabytes of each precision, against what the GPUs can hold."""
    _, ax = plt.subplots(figsize=(8, 3))
    for y, (name, (weights, cache)) in enumerate(gb.items()):
        ax.barh(name, weights, 0.65, color=color(name))
        ax.barh(name, cache, 0.65, left=weights, color=color(name), alpha=0.3)
        ax.text(3, y, f"weights {weights:.0f}", va="center", color="white", size=9)
        ax.text(weights + cache - 1, y, f"cache {cache:.0f}", ha="right", va="center", size=9)
    for name, limit in room.items():
        ax.vlines(limit, -0.5, len(gb), color="#555555", ls=":", lw=1.2)
        ax.text(limit, -0.6, name, ha="center", size=8)
    ax.set(ylim=(len(gb) - 0.5, -0.95), xlabel="GB", title=title)
    show()


def steps(seconds: Mapping[str, Mapping[str, float]], title: str) -> None:
    """Where the time of a step goes, for each labelled case."""
    figure, ax = plt.subplots(figsize=(7.5, 3.8))
    frame = 1000 * pd.DataFrame(seconds).T
    frame.plot.barh(ax=ax, stacked=True, width=0.7, color=[NEUTRALS[0], *NEUTRALS[2:]])
    for y, total in enumerate(frame.sum(axis=1)):
        ax.text(total, y, f" {total:.0f}", va="center")
    ax.invert_yaxis()
    ax.set_xlabel("milliseconds until every user has one more token")
    ax.legend(loc="upper right", fontsize=10)
    figure.suptitle(title)
    show()


def grouped_bars(ax: Axes, frame: pd.DataFrame, pattern: str) -> None:
    width = 0.85 / len(frame.columns)
    for i, name in enumerate(frame):
        x = np.arange(len(frame)) + (i + 0.5) * width - 0.425
        bars = ax.bar(x, frame[name], width * 0.92, color=color(name), label=name)
        ax.bar_label(bars, fmt=pattern, padding=1)
    ax.set_xticks(range(len(frame)), frame.index)
    ax.margins(y=0.08)


def value(per_gpu: pd.DataFrame, per_dollar: pd.DataFrame, title: str) -> None:
    """What tokens cost, from tokens a second and a dollar by GPU (rows) and precision (columns)."""
    _, ax = plt.subplots(figsize=(7.5, 3.5))
    prices = (3600 * per_gpu / per_dollar).max(axis=1).dropna()
    labels = {gpu: f"{gpu}\nUSD {price:.2f} an hour" for gpu, price in prices.items()}
    cost = 1e6 / per_dollar.where(per_dollar > 0)  # no bar where no arrangement works
    grouped_bars(ax, cost.rename(labels), "{:.2f}")
    ax.set(title=title, ylabel="USD for a million generated tokens")
    ax.legend(fontsize=10)
    show()

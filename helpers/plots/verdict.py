"""Figures and tables for notebook 10."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from helpers.assessment.layer_errors import LIMITS
from helpers.assessment.verdict import WORTHWHILE, Verdict
from helpers.plots import COLORS, NEUTRALS, table
from helpers.recorded import Result

LOSS = "loss (nats per token)"
ENGINES = {"te": "TE", "fused": "no TE"}


def evidence(verdict: Verdict, name: str) -> None:
    """Each layer's output error against its limit, and each pair's held-out losses."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3.5), width_ratios=(3, 2))
    errors = verdict.layers["output error"]
    parts = errors.index.str.extract(r"\.(?P<block>\d+)\.(?P<kind>.*)")
    for (kind, group), marker in zip(parts.groupby("kind", sort=False), "os^D", strict=False):
        values = errors.iloc[group.index]
        left.plot(group["block"].astype(int), values, marker, linestyle=":", label=kind)
    limit = LIMITS["output error"]
    left.axhline(limit, color="black", linewidth=0.8)
    left.text(0, limit, "above this, keep it in BF16", va="bottom", fontsize=9)
    left.set(title="Each layer alone (emulated)", xlabel="block", ylabel="output error per token")
    left.set_ylim(0, 1.4 * max(limit, errors.max()))
    left.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    left.legend(ncols=4, loc="upper center", columnspacing=0.8, handletextpad=0.3)

    for precision, marker in ("bf16", "o"), ("fp8", "x"):
        losses = verdict.runs[precision]
        right.plot(losses, marker, color=COLORS[precision], markersize=8, label=precision)
        right.axhline(verdict.start[precision], color=COLORS[precision], linestyle=":")
    right.set(xlabel="seed", ylabel=f"held-out {LOSS}")
    right.set_title(f"Before (dotted) and after {len(verdict.curves)} steps")
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0.1)
    for ax in left, right:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(f"{name}: {verdict.report.choice.label}")
    plt.show()


def losses(runs: Mapping[str, Sequence[float]], title: str) -> None:
    """Training curves, each named for its precision first."""
    _, ax = plt.subplots(figsize=(8, 2.9))
    for (label, values), style in zip(runs.items(), ("o-", "s-", "^--"), strict=False):
        color = COLORS[label.split(",")[0]]
        ax.plot(range(1, len(values) + 1), values, style, color=color, markersize=5, label=label)
    ax.set(title=title, xlabel="step", ylabel=f"training {LOSS}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    plt.show()


def speedups(estimates: Mapping[str, Mapping[int, float]], measured: Result) -> None:
    """Estimated speed against the size of a step, with what was really measured on top."""
    _, ax = plt.subplots(figsize=(8, 3.6))
    rows = ratios(measured)
    for (name, speeds), color in zip(estimates.items(), NEUTRALS, strict=False):
        ax.plot(list(speeds), list(speeds.values()), color=color, label=name)
        own = rows[rows["model"] == name]
        ax.plot(own["tokens"], own["speed, TE"], "o", color=color)
    ax.axhline(1, color="black", linewidth=0.8)
    ax.axhline(WORTHWHILE, color="black", linewidth=0.8, linestyle=":", label="worth switching")
    ax.set(xscale="log", xlabel="tokens per step", ylabel="FP8's speed (eager BF16 = 1)")
    ax.set_title(f"Lines: estimated. Dots: with TE, {measured.label}")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    plt.show()


def ratios(measured: Result) -> pd.DataFrame:
    rows: list[dict[str, Any]] = []
    groups = pd.DataFrame(measured["rows"]).groupby(["model", "tokens"], sort=False)
    for _, group in groups:
        cases = {row["engine"]: row for row in group.to_dict("records")}
        plain = cases["torch"]
        row = {"model": plain["model"], "tokens": plain["tokens"], "BF16 ms": plain["step_ms"]}
        for engine in filter(cases.get, ENGINES):
            row[f"speed, {ENGINES[engine]}"] = plain["step_ms"] / cases[engine]["step_ms"]
            row[f"memory, {ENGINES[engine]}"] = cases[engine]["peak_mib"] / plain["peak_mib"]
        rows.append(row)
    return pd.DataFrame(rows)


def measurements(measured: Result) -> None:
    rows = ratios(measured)
    formats = {column: "{:.2f}×" for column in rows.columns[3:]} | {"BF16 ms": "{:.0f}"}
    table(rows, f"FP8 linears as a multiple of eager BF16, {measured.label}", formats)

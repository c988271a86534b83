"""Figures and tables for notebook 12."""

import matplotlib.pyplot as plt
import pandas as pd

from helpers.plots import COLORS, show, table


def forecast(rows: pd.DataFrame, title: str) -> None:
    caption = f"{title} (an estimate, {rows['estimated'].iloc[0]})"
    shown = rows.drop(columns="estimated").assign(fits=rows["fits"].map({True: "yes", False: "no"}))
    table(shown.reset_index(), caption, {"gib": "{:.1f}", "ms": "{:.0f}", "speed": "{:.2f}×"})


def falls(runs: pd.DataFrame, title: str) -> None:
    """How far the loss fell. `runs` has a row for each seed, and a column for each precision."""
    _, ax = plt.subplots(figsize=(7.5, 2.9))
    for (precision, values), shift in zip(runs.items(), (-0.18, 0.18), strict=True):
        label, color = str(precision).upper(), COLORS[str(precision)]
        bars = ax.barh(runs.index + shift, values, 0.34, color=color, label=label)
        ax.bar_label(bars, fmt="{:.3f}", padding=3)
    ax.set_yticks(runs.index, [f"seed {seed}" for seed in runs.index])
    ax.invert_yaxis()
    ax.set(xlabel="fall in held-out loss (nats per token; longer is better)", title=title)
    ax.margins(x=0.1)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    show()

"""Figures for fine-tuning a Llama."""

import matplotlib.pyplot as plt
from matplotlib.ticker import PercentFormatter

from helpers.plots import COLORS, NEUTRALS, show
from helpers.recorded import Result
from helpers.recorded.gaps import fine_tuning_gaps

SIZES = {
    "trainer-1b": "1B, in full\n4 sequences",
    "trainer-8b-lora": "8B, LoRA\n4 sequences",
    "trainer-1b-single": "1B, in full\n1 sequence",
}
# Each case's label, colour and marker, and its distance from the middle of its row.
CASES = {
    "fp8-fused": ("our fused FP8", COLORS["fp8"], "o", -0.18),
    "fp8-torchao": ("torchao's FP8", NEUTRALS[3], "s", 0.18),
}


def headline(result: Result) -> None:
    """Speed and memory under `Trainer`, against compiled BF16 on padded batches."""
    rows = {(row["size"], row["case"]): row for row in result["rows"]}
    figure, (speed, memory) = plt.subplots(1, 2, figsize=(8.5, 3.6), sharey=True)
    for axes, key, offset, pattern, unit in (
        (speed, "speedup", 0, "{:.2f}×", "speed ÷ BF16's (longer is better)"),
        (memory, "memory_change", 1, "{:.0%}", "peak memory ÷ BF16's (shorter is better)"),
    ):
        for case, (label, color, _, shift) in CASES.items():
            values = [rows[size, case][key] + offset for size in SIZES]
            places = [place + shift for place in range(len(SIZES))]
            bars = axes.barh(places, values, 0.34, color=color, label=label)
            axes.bar_label(bars, fmt=pattern, label_type="center", color="white", weight="bold")
        axes.axvline(1, color=COLORS["bf16"], label="compiled BF16")
        axes.set_xlabel(unit)
    memory.xaxis.set_major_formatter(PercentFormatter(1))
    speed.set_yticks(range(len(SIZES)), SIZES.values())
    speed.invert_yaxis()
    figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    point = "Our layers are faster in all three runs, and save most memory with LoRA"
    figure.suptitle(f"{point}\nLlamas under Trainer, {result.label}")
    show()


def gaps(*results: Result) -> None:
    """The share of BF16's fall in held-out loss that each saved model has."""
    figure, axes = plt.subplots(figsize=(8.5, 3.9))
    settings: list[str] = []
    points: dict[str, list[tuple[float, int]]] = {case: [] for case in CASES}
    for result in results:
        kept = fine_tuning_gaps(result)["kept"].reset_index()
        size = result["model"].split("-")[1]
        for setting, runs in kept.groupby("setting", sort=False):
            for case, found in points.items():
                found += [(share, len(settings)) for share in runs["kept"][runs["case"] == case]]
            settings.append(f"{size}, {setting}")
    for case, (label, color, marker, shift) in CASES.items():
        shares, places = [p[0] for p in points[case]], [p[1] + shift for p in points[case]]
        axes.plot(shares, places, marker, color=color, alpha=0.8, label=label)
    axes.axvline(1, color=COLORS["bf16"], label="BF16")
    axes.set_yticks(range(len(settings)), settings)
    axes.set_ylim(len(settings) - 0.5, -0.5)
    axes.grid(axis="y")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("fall in held-out loss ÷ BF16's, one point for each seed")
    least = min(share for found in points.values() for share, _ in found)
    point = (
        f"Saved and run in FP32, every FP8 run keeps at least {int(100 * least)}% of BF16's gain"
    )
    figure.suptitle(f"{point}\nSmolLM2, {results[0].label}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    show()

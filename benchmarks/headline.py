"""The README's figure: the memory and the speed of a step, in five of the benchmark's sizes."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from helpers.benchmark.cases import BASELINE
from helpers.plots import COLORS, use_style
from helpers.plots.benchmark import by_size_and_case
from helpers.recorded import Result

PICTURED = {
    "wide": "GPT 0.4B\nlong\nbatches",
    "llama-1b": "Llama 1B\nlong\nbatches",
    "trainer-1b": "Llama 1B\nTrainer,\n4 chats",
    "trainer-1b-single": "Llama 1B\nTrainer,\n1 chat",
    "trainer-8b-lora": "8B LoRA\nTrainer,\n4 chats",
}
BARS: dict[str, tuple[str, dict[str, Any]]] = {
    BASELINE: ("BF16, compiled (baseline)", {"color": COLORS["bf16"]}),
    "bf16-padding-free": ("BF16 without padding", {"color": COLORS["bf16"], "alpha": 0.45}),
    "fp8-te": ("FP8, TE", {"color": "white", "ec": COLORS["fp8"], "hatch": "///"}),
    "fp8-torchao": ("FP8, torchao", {"color": "white", "ec": COLORS["fp8"], "hatch": "..."}),
    "fp8-fused": ("FP8, this course's fused layers", {"color": COLORS["fp8"]}),
}


def memory_and_speed(benchmark: Result) -> Figure:
    """A group of bars for each size. Where a case has no result, the gap says why."""
    use_style()
    rows = by_size_and_case(benchmark)
    cases = {c: bar for c, bar in BARS.items() if any((s, c) in rows.index for s in PICTURED)}
    gap = 0.87 / len(cases)
    figure, (memory, speed) = plt.subplots(1, 2, figsize=(11, 4))
    crowded = len(cases) * len(PICTURED) > 9
    text: dict[str, Any] = {"fontsize": 9, "padding": 3, "rotation": 90 * crowded}
    for place, (case, (label, style)) in enumerate(cases.items()):
        chosen = rows.reindex([(size, case) for size in PICTURED])
        x, other = np.arange(len(PICTURED)) + gap * (place - (len(cases) - 1) / 2), case != BASELINE
        bars = memory.bar(x, chosen.peak_mib / 1024, 0.93 * gap, label=label, **style)
        changes = [f"{v:+.0%}".replace("-", "−") * other for v in chosen.memory_change]
        memory.bar_label(bars, changes, **text)
        bars = speed.bar(x, chosen.speedup, 0.93 * gap, **style)
        speed.bar_label(bars, [f"{v:.2f}×" * other for v in chosen.speedup], **text)
        for at, status in zip(x, chosen.status.fillna("not run"), strict=True):
            for axes in (memory, speed) if status != "ok" else ():
                axes.text(at, 0, f" {status}", rotation=90, fontsize=7, ha="center", va="bottom")
    for axes in memory, speed:
        axes.set_xticks(range(len(PICTURED)), list(PICTURED.values()))
        axes.margins(y=0.2 if crowded else 0.08)
    memory.set(title="Peak memory (lower is better)", ylabel="GiB allocated")
    speed.set(title="Speed (higher is better)", ylabel="steps per second ÷ baseline's")
    figure.legend(loc="outside lower center", ncols=len(cases))
    figure.suptitle(f"A whole training step, {benchmark.label}")
    return figure

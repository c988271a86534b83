"""`python -m benchmarks report`: write the recorded results into the README and the docs.

A table stands between `<!-- recorded: NAME -->` and `<!-- end -->`. A test fails if one is stale.
"""

import argparse
import re
import statistics
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.experiments import fine_tuning as fine_tuning_short
from benchmarks.experiments import fine_tuning_check, fine_tuning_long
from benchmarks.experiments.llama_convergence import from_scratch_gaps
from benchmarks.experiments.single_pass import gaps
from benchmarks.experiments.te_split import COMPARED
from benchmarks.headline import memory_and_speed
from helpers import recorded
from helpers.analysis.validation import half_interval
from helpers.benchmark.cases import (
    BASELINE,
    CASES,
    GPT_SIZES,
    LLAMA_CASES,
    LLAMA_SIZES,
    TRAINER_CASES,
    TRAINER_SIZES,
    WRONG,
)
from helpers.errors import SettingError
from helpers.experiments.forecast_check import errors
from helpers.recorded.gaps import fine_tuning_gaps

PAGES = ("README.md", "docs/results.md")
BLOCK = re.compile(r"(<!-- recorded: (\w+) -->\n).*?(<!-- end -->)", re.S)
SIZES = GPT_SIZES


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    heading = list(heading)
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def signed(share: float, digits: int = 0) -> str:
    return f"{share:+.{digits}%}".replace("-", "−")


def benchmark(name: str = "benchmark") -> dict[tuple[str, str], dict[str, Any]]:
    return {(row["case"], row["size"]): row for row in recorded.load(name)["rows"]}


def by_case(
    cell: Callable[[Any], str],
    cases: Iterable[str] = CASES,
    sizes: Collection[str] = SIZES,
    shown: Collection[str] = ("ok",),  # a row with another status shows that instead
    source: str = "benchmark",
) -> str:
    rows = benchmark(source)
    cases = [case for case in cases if any((case, size) in rows for size in sizes)]

    def text(case: str, size: str) -> str:
        row = rows.get((case, size), {"status": "–"})
        return cell(row) if row["status"] in shown else row["status"]

    return table(["Case", *sizes], ([f"`{c}`", *(text(c, s) for s in sizes)] for c in cases))


def headline(sizes: Collection[str] = SIZES) -> str:
    cases = ["fp8-te", "fp8-te-current", "fp8-torchao"]
    cases += "fp8-fused", "fp8-fused-8bit", "fp8-fused-lean"
    return by_case(lambda r: f"{r['speedup']:.2f}×, {signed(r['memory_change'])}", cases, sizes)


def speed(*where: Any, **options: Any) -> str:
    def cell(row: dict[str, Any]) -> str:
        spread = f"{row['step_ms_min']:.1f}–{row['step_ms_max']:.1f}"
        return f"{row['step_ms']:.1f} ({spread}) **{row['speedup']:.2f}×**"

    return by_case(cell, *where, **options)


def te_split() -> str:
    return speed([BASELINE, *COMPARED], source="te_split")


def memory(*where: Any) -> str:
    return by_case(
        lambda r: f"{r['peak_mib']:.0f} ({r['reserved_mib']:.0f}) **{signed(r['memory_change'])}**",
        *where,
    )


def profile(sizes: Iterable[str] = SIZES[1:]) -> str:
    rows = benchmark()
    kinds = {(c, s): rows[c, s]["profile_ms"] for s in sizes for c in (BASELINE, "fp8-fused")}
    lines = ([s, f"`{c}`", *(f"{ms:.1f}" for ms in k.values())] for (c, s), k in kinds.items())
    return table(["Size", "Case", *next(iter(kinds.values()))], lines)


def val_curves(name: str) -> dict[str, list[list[float]]]:
    """Each case's validation losses in a paired-run experiment, a curve for each seed."""
    curves: dict[str, list[list[float]]] = {}
    for row in recorded.load(name)["rows"]:
        curves.setdefault(row["case"], []).append(row["val_losses"])
    return curves


def convergence() -> str:
    curves = val_curves("convergence")

    def cells(case: str, pick: Callable[[list[float]], float]) -> list[str]:
        own, base = (statistics.mean(map(pick, curves[name])) for name in (case, "bf16-te"))
        return [f"{own:.4f}", signed(own / base - 1, 2)]

    def line(case: str) -> list[str]:
        seeds = ", ".join(f"{curve[-1]:.4f}" for curve in curves[case])
        return [f"`{case}`", seeds, *cells(case, lambda curve: curve[-1]), *cells(case, min)]

    heading = ["Case", "Final, by seed", "Mean final", "Gap", "Mean best", "Gap"]
    return table(heading, map(line, curves))


def fp4() -> str:
    finals = {case: [curve[-1] for curve in curves] for case, curves in val_curves("fp4").items()}

    def line(case: str) -> list[str]:
        each = [own / base - 1 for own, base in zip(finals[case], finals["bf16"], strict=True)]
        seeds = ", ".join(f"{loss:.4f}" for loss in finals[case])
        return [f"`{case}`", seeds, signed(statistics.mean(each), 2)]

    return table(["Case", "Final, by seed", "Mean gap"], map(line, finals))


def launch() -> str:
    ms = {(row["case"], row["graph"]): row["step_ms"] for row in recorded.load("launch")["rows"]}
    lines = ([f"`{c}`", f"{ms[c, False]:.1f}", f"{ms[c, True]:.1f}"] for c, graph in ms if graph)
    return table(["Case", "Eager, ms", "CUDA graph, ms"], lines)


def hardware() -> str:
    names = {"torch": "torch", "cudnn": "cuDNN", "transformer_engine": "TE", "triton": "Triton"}
    found = recorded.load("benchmark").environment
    versions = ", ".join(f"{name} {found[key]}" for key, name in names.items())
    return f"Recorded on one {found['device']}, with {versions} and torchao {found['torchao']}.\n"


def gradients(cases: Iterable[str] = CASES, sizes: Collection[str] = SIZES) -> str:
    def cell(row: dict[str, Any]) -> str:
        error = row.get("gradient_error")
        return "not checked" if error is None else f"{error:.1%}"

    return by_case(cell, cases, sizes, shown=("ok", WRONG))


def single_pass() -> str:
    def line(row: Any) -> list[str]:
        gap = f"**{signed(row.gap, 2)}** ± {row.margin:.2%}" if row.case != "bf16-te" else "–"
        return [f"`{row.case}`", row.scored, row.seeds, f"{row.loss:.4f}", gap]

    result = recorded.load("single_pass")
    heading = ["Case", "Scored in", "Seeds", "Mean loss", "Gap, 95% interval"]
    return f"{result['text']}:\n\n" + table(heading, map(line, gaps(result).itertuples()))


def all_fine_tunes() -> pd.DataFrame:
    """The gaps of the three experiments, with their runs in the order of their settings."""
    frames = []
    for experiment in fine_tuning_short, fine_tuning_long, fine_tuning_check:
        frame = fine_tuning_gaps(recorded.load(experiment.__name__.rpartition(".")[2])).sort_index()
        for name, setting in experiment.SETTINGS.items():
            label = f"360M, {name}" if experiment is fine_tuning_check else name
            frames.append(frame.loc[[name], list(setting.cases), :].rename({name: label}))
    return pd.concat(frames)


def fine_tuning() -> str:
    def line(key: tuple[str, str], runs: pd.DataFrame) -> list[str]:
        (setting, case), mean, margin = key, runs.mean(), half_interval(runs.saved)
        saved = f"**{signed(mean.saved, 2)}** ± {margin:.2%}"
        others = (signed(mean[score], 2) for score in ("saved_bf16", "exported"))
        gaps = [signed(mean.trained, 2), saved, *others, f"{mean.kept:.0%}"]
        return [setting, f"`{case}`", f"{mean.loss:.4f}", *(["–"] * 5 if case == "bf16" else gaps)]

    rows = starmap(line, all_fine_tunes().groupby(["setting", "case"], sort=False))
    scores = ["As trained", "As saved", "Saved, run in BF16", "As exported", "Gain kept"]
    return table(["Run", "Case", "Saved loss", *scores], rows)


def fine_tuning_headline() -> str:
    means = all_fine_tunes().groupby(["setting", "case"], sort=False).mean()

    def cells(setting: str) -> Iterable[str]:
        for score in "saved", "saved_bf16":
            for case in "fp8-fused", "fp8-torchao":
                gap = means[score].get((setting, case))
                yield "–" if gap is None else signed(gap, 2)

    heading = ["Run", "Fused", "torchao", "Fused, run in BF16", "torchao, run in BF16"]
    return table(heading, ([setting, *cells(setting)] for setting in means.index.unique("setting")))


def trainer_headline() -> str:
    """Speed and memory under `Trainer`, beside the range of the real fine-tunes' gaps in loss."""
    rows, means = benchmark(), all_fine_tunes().groupby(["setting", "case"]).mean().reset_index()

    def cells(case: str, size: str) -> list[str]:
        if not (row := rows.get((case, size))):
            return ["–"] * 3
        alike = means.setting.str.startswith("LoRA") == bool(TRAINER_SIZES[size].lora_rank)
        found = means.loc[alike & (means.case == case), ["saved", "saved_bf16"]].stack()
        loss = f"{signed(found.min(), 2)} to {signed(found.max(), 2)}" if len(found) else "–"
        return [f"{row['speedup']:.2f}×", signed(row["memory_change"]), loss]

    cases = ["fp8-fused", "fp8-torchao", "bf16-padding-free", "bf16-checkpointing"]
    cases += "fp8-fused-checkpointing", "nf4-qlora-checkpointing"
    lines = ([f"`{c}`", *cells(c, "trainer-1b"), *cells(c, "trainer-8b-lora")] for c in cases)
    heading = ["Case", "1B in full: speed", "Memory", "Loss", "8B LoRA: speed", "Memory", "Loss"]
    return table(heading, (line for line in lines if set(line[1:]) != {"–"}))


def trainer_speed() -> str:
    def cell(row: dict[str, Any]) -> str:
        return f"{1000 * row['step_tokens'] / row['step_ms']:,.0f} **{row['speedup']:.2f}×**"

    return by_case(cell, TRAINER_CASES, TRAINER_SIZES)


def trainer_pairs() -> str:
    """Each fused case against a BF16 case that has the same help."""
    rows, sizes = benchmark(), [name for name, size in TRAINER_SIZES.items() if size.rivals]

    def cell(way: str, size: str) -> str:
        ours, theirs = rows[f"fp8-fused-{way}", size], rows[f"bf16-{way}", size]
        change = ours["peak_mib"] / theirs["peak_mib"] - 1
        return f"{ours['speedup'] / theirs['speedup']:.2f}×, {signed(change)}"

    ways = {"padding-free": "Padding-free batches", "checkpointing": "Activation checkpointing"}
    lines = ([label, *(cell(way, size) for size in sizes)] for way, label in ways.items())
    return table(["Both have", *sizes], lines)


def decoding() -> str:
    rows = recorded.load("decoding")["rows"]
    return table(["Case", "ms a token"], ([f"`{r['case']}`", f"{r['token_ms']:.1f}"] for r in rows))


def drop_in() -> str:
    def line(key: tuple[str, int], rows: pd.DataFrame) -> list[object]:
        best = rows.sort_values("step_ms").groupby("engine").first()  # compiled or not
        speed, change = best.step_ms["torch"] / best.step_ms, best.peak_mib / best.peak_mib["torch"]
        cells = [f"{speed[name]:.2f}×, {signed(change[name] - 1)}" for name in ("fused", "te")]
        return [*key, f"{best.step_ms['torch']:.0f}", *cells]

    groups = pd.DataFrame(recorded.load("conversion")["rows"]).groupby(["model", "tokens"])
    return table(["Model", "Tokens a step", "BF16, ms", "`fused`", "`te`"], starmap(line, groups))


def from_scratch() -> str:
    def line(case: str, own: Any) -> list[str]:
        mean = f"**{signed(own.mean(), 2)}** ± {half_interval(own):.2%}"
        return [f"`{case}`", ", ".join(signed(gap, 2) for gap in own), mean]

    frame = from_scratch_gaps(recorded.load("llama_convergence"))
    return table(["Case", "Gap, by seed", "Mean, 95% interval"], starmap(line, frame.items()))


def forecast_errors() -> str:
    def line(key: tuple[str, str], row: Any) -> list[str]:
        gib, ms, speed = ((row[f"forecast {name}"], row[name]) for name in ("gib", "ms", "speed"))
        cells = "{:.1f} / {:.1f}".format(*gib), "{:.0f} / {:.0f}".format(*ms)
        return [key[0], f"`{key[1]}`", *cells, "{:.2f}× / {:.2f}×".format(*speed)]

    return table(["Shape", "Way", "GiB", "ms", "Speed"], starmap(line, errors().iterrows()))


MAKERS = (
    *(headline, hardware, speed, memory, gradients, profile, convergence, single_pass, fp4),
    *(te_split, launch, forecast_errors, trainer_pairs, trainer_headline),
    *(fine_tuning, fine_tuning_headline, from_scratch, trainer_speed, decoding, drop_in),
)
TABLES: dict[str, Callable[[], str]] = {make.__name__: make for make in MAKERS}
TABLES |= {
    f"llama_{f.__name__}": partial(f, LLAMA_CASES, LLAMA_SIZES) for f in (speed, memory, gradients)
}
TABLES |= {f"llama_{f.__name__}": partial(f, LLAMA_SIZES) for f in (headline, profile)}
TABLES |= {
    f"trainer_{f.__name__}": partial(f, TRAINER_CASES, TRAINER_SIZES) for f in (memory, gradients)
}


def refreshed(page: str) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}{TABLES[block[2]]()}\n{block[3]}", page)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def main(args: argparse.Namespace) -> int:
    if not all(Path(page).is_file() for page in PAGES):
        raise SettingError("The README and docs/ are not here. Run this in the course's folder.")
    for path in map(Path, PAGES):
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
    memory_and_speed(recorded.load("benchmark")).savefig("docs/headline.png", dpi=130)
    return 0

"""What `assess` returns: the evidence, and the decision that follows from it."""

import math
import textwrap
from dataclasses import dataclass, field

import pandas as pd

from helpers.analysis.validation import half_interval
from helpers.assessment.options import FUSED, LINEARS, TORCHAO, way_of
from helpers.assessment.step_cost import Cost
from helpers.conversion.report import Report
from helpers.conversion.selection import REQUESTED

WORTHWHILE = 1.1  # a smaller speed-up does not pay for the risk and the upkeep
LAGGING = 0.2  # a run that misses this share of FP32's progress is no fair witness
IDLE = "its forward never ran"
ON_PURPOSE = ("output head", REQUESTED, "LoRA adapter", "a router")
HOW = {LINEARS: "convert", FUSED: "convert with fuse=True", TORCHAO: "torchao with torch.compile"}


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """Print it. Its fields hold the evidence. Held-out losses are those of the master weights."""

    report: Report  # the conversion that was tried
    layers: pd.DataFrame  # errors, underflow and saturation, a row per convertible layer
    keep: dict[str, str]  # layers kept in BF16, the caller's too, and why: pass it to `convert`
    cost: Cost | None = None  # None, like what follows, if nothing is left to convert
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)  # held-out loss, a row per seed
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)  # training loss, a row per step
    start: dict[str, float] = field(default_factory=dict)  # held-out loss before training
    tolerance: float = 0.01
    reference: tuple[float, ...] = ()  # how far each seed's held-out loss falls in FP32
    others: tuple[tuple[str, Cost], ...] = ()  # ways to train in FP8 whose loss was not tried
    one_batch: bool = False  # whether every run trained on the same single batch

    @property
    def gap(self) -> float:
        """FP8's held-out loss less BF16's, on average over the paired runs."""
        return float((self.runs["fp8"] - self.runs["bf16"]).mean(skipna=False))

    @property
    def margin(self) -> float:
        """Half the gap's 95% interval, over seeds. It is infinite if the seeds changed nothing."""
        gaps = self.runs["fp8"] - self.runs["bf16"]
        return math.inf if self.one_batch or gaps.nunique(dropna=False) < 2 else half_interval(gaps)

    @property
    def falls(self) -> pd.DataFrame:
        """How far the held-out loss fell in each precision, a row per seed."""
        falls = pd.Series(self.start) - self.runs
        return falls.assign(fp32=self.reference) if len(self.reference) == len(falls) else falls

    @property
    def lagging(self) -> list[str]:
        """The precisions that surely learned much less than FP32."""
        if "fp32" not in (falls := self.falls) or (falls["fp32"] <= 0).any():
            return []
        missed = {name: (1 - LAGGING) * falls["fp32"] - falls[name] for name in self.runs}
        return [name for name, short in missed.items() if short.mean() > half_interval(short)]

    @property
    def quality(self) -> str:
        """Whether the gap is within the tolerance: "holds", "worse" or "unclear"."""
        if self.runs.empty:
            return "unclear"
        allowed = self.tolerance * abs(self.runs["bf16"].mean())
        if not math.isfinite(self.gap) or self.gap - self.margin > allowed:
            return "worse"
        return "holds" if self.gap + self.margin <= allowed and not self.lagging else "unclear"

    @property
    def options(self) -> dict[str, Cost]:
        """The cost of each way to train in FP8, the fastest first."""
        costs = [(way_of(self.report), self.cost), *self.others] if self.cost else []
        return dict(sorted(costs, key=lambda pair: -pair[1].speedup))

    @property
    def best(self) -> str:
        """The fastest way to train, or "bf16" if FP8 gains too little."""
        return next((w for w, cost in self.options.items() if cost.speedup >= WORTHWHILE), "bf16")

    @property
    def obstacle(self) -> str:
        """Why the trial cannot speak for this model, or an empty string."""
        if self.quality == "worse":
            return ""
        if self.cost and self.margin == math.inf:
            return "there is too little data: every seed ended alike. Pass more batches or steps"
        if self.best != "bf16":
            return ""
        if self.report.unfused and not self.report.fused:
            return f"nothing could be fused, since {next(iter(self.report.unfused.values()))}"
        blocked = {name: (size, why) for name, size, why in self.report.bare}
        tried = 0
        for layer in self.report.layers:
            size, why = layer.inputs * layer.outputs, self.keep.get(layer.name, layer.reason)
            if layer.converted or (layer.name in self.keep and why not in (IDLE, REQUESTED)):
                tried += size
            elif not any(purpose in why for purpose in ON_PURPOSE):
                blocked[layer.name] = size, why
        if tried > sum(size for size, _ in blocked.values()):
            return ""
        name = max(blocked, key=lambda name: blocked[name], default=None)
        example = "" if name is None else f", such as {name or 'the model'} ({blocked[name][1]})"
        return f"too few of the weights could be converted{example}. See verdict.report"

    @property
    def decision(self) -> str:
        """One of "stay in BF16", "try FP8", "switch to FP8" and "no verdict"."""
        if self.obstacle:
            return "no verdict"
        if not self.cost or self.quality == "worse" or self.best == "bf16":
            return "stay in BF16"
        proven = self.cost.measured and self.cost.speedup >= WORTHWHILE and self.quality == "holds"
        return "switch to FP8" if proven else "try FP8"

    @property
    def reason(self) -> str:
        if self.obstacle or not self.cost:
            return self.obstacle or "no layer is left to convert, since FP8 would harm each"
        quality = {
            "holds": f"the loss is within the {self.tolerance:.1%} tolerance",
            "worse": f"the loss is more than {self.tolerance:.1%} above BF16's",
            "unclear": "these runs are too few or too noisy to show that the loss holds",
        }[self.quality]
        if self.quality == "unclear" and self.lagging:
            quality = f"{self.lagging[0].upper()} learned much less than FP32 in these runs"
        way, cost = next(iter(self.options.items()))
        fast = cost.speedup >= WORTHWHILE
        speed = f"a step {'is' if cost.measured else 'should be'} "
        speed += "faster" if fast else "slower" if cost.speedup < 1 else "hardly faster"
        speed += f". The fastest way is {HOW[way]}" * fast
        return f"{quality}, {'and' if fast == (self.quality == 'holds') else 'but'} {speed}"

    def __repr__(self) -> str:
        report = self.report
        count = f"{len(report.converted)} of {len(report.layers)} linear layers"
        fused = f", with {len(report.fused)} decoder layers fused" * bool(report.fused)
        kept = [f"{name or 'the model'} ({why})" for name, why in self.keep.items()]
        kept[4:] = [f"and {len(kept) - 4} more"] if kept[4:] else []
        lines = {
            "Verdict": f"{self.decision}: {self.reason}.",
            "Tried": f"{count} ({report.share:.0%} of the matmul weights){fused}, in "
            f"{report.choice.label}.",
            "Keep in BF16": f"{'; '.join(kept) or 'no more layers than convert leaves anyway'}.",
        }
        if self.cost and not report.fused:
            worst = self.layers.reindex(report.converted).max()
            lines["Worst layer"] = (
                f"output error {worst['output error']:.1%}, underflow {worst['underflow']:.1%}, "
                f"saturation {worst['saturation']:.1%} (emulated)."
            )
        if cost := self.cost:
            lines |= {"Held-out loss": self.losses_in_words(), "Speed": speed_in_words(cost)}
            lines["Memory"] = (
                f"{cost.memory_ratio:.2f}× BF16's: {cost.fp8_mib:,.0f} MiB against "
                f"{cost.bf16_mib:,.0f}, {'measured' if cost.measured else 'estimated'}."
            )
        for way, cost in self.others:
            lines[way] = (
                f"{cost.speedup:.2f}× the speed in {cost.memory_ratio:.2f}× the memory, "
                f"{cost.source}. Its loss was not tried."
            )
        return "\n".join(
            textwrap.fill(text, 96, initial_indent=f"{title:<15}", subsequent_indent=" " * 15)
            for title, text in lines.items()
        )

    def losses_in_words(self) -> str:
        falls = self.falls.mean(skipna=False)
        text = ", ".join(f"{fall:.3g} in {name.upper()}" for name, fall in falls.items())
        text = f"from {self.start['bf16']:.3f} it fell by {text}, over {len(self.curves)} steps. "
        if self.start["fp8"] != self.start["bf16"]:
            text += f"FP8's stored weights started from {self.start['fp8']:.3f}. "
        text += f"FP8's gap to BF16 is {self.gap:+.2g}"
        if math.isfinite(self.margin):
            text += f" ± {self.margin:.2g} (95% interval, {len(self.runs)} pairs)"
        if (falls <= 0).all():
            text += ". No run improved, so this says little: try more steps, or another lr"
        if "bf16" in self.lagging:
            text += ". Updates this small round away in 16-bit weights: use FP32 master weights"
        return f"{text}."


def speed_in_words(cost: Cost) -> str:
    times = f" ({cost.fp8_ms:.0f} ms against {cost.bf16_ms:.0f})" if cost.measured else ""
    wait = " A step this small may leave the GPU waiting for Python." if cost.launch_bound else ""
    step = f"for a step of {cost.tokens:,} tokens"
    return f"{cost.speedup:.2f}× {cost.baseline}'s{times} {step}, {cost.source}.{wait}"

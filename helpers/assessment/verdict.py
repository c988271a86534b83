"""`assess`: should this model train in FP8? The evidence, and a verdict."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from helpers.analysis.memory import MIB
from helpers.analysis.validation import half_interval
from helpers.assessment.layer_errors import layer_errors, over_limits
from helpers.assessment.model_copy import Loss, MakeOptimizer, ModelCopy, default_loss
from helpers.assessment.step_cost import Cost, Workload, estimate, time_and_peak, trace
from helpers.conversion.converter import convert
from helpers.conversion.report import Report
from helpers.conversion.selection import is_linear
from helpers.errors import DivergedError, SettingError, at_least, explain_out_of_memory
from helpers.numerics.recipes import Recipe, get_recipe

WORTHWHILE = 1.1  # a smaller speed-up does not pay for the risk and the upkeep
MOST_BATCHES = 64  # taken from a longer loader
PROBED_BATCHES = 2  # the second meets the scales that the first left


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """Print it. Its fields hold the evidence."""

    report: Report  # the conversion that was tried
    layers: pd.DataFrame  # errors, underflow and saturation, a row per convertible layer
    keep: dict[str, str]  # layers to keep in BF16, and why: pass it on to `convert`
    cost: Cost | None = None  # None, like what follows, if nothing is left to convert
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)  # held-out loss, a row per seed
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)  # training loss, a row per step
    start: dict[str, float] = field(default_factory=dict)  # held-out loss before training
    tolerance: float = 0.01

    @property
    def gap(self) -> float:
        """FP8's held-out loss less BF16's, on average over the paired runs."""
        return float((self.runs["fp8"] - self.runs["bf16"]).mean(skipna=False))

    @property
    def margin(self) -> float:
        """Half the gap's 95% interval, over seeds. The held-out batches do not vary."""
        return half_interval(self.runs["fp8"] - self.runs["bf16"])

    @property
    def noise(self) -> float:
        """The range of BF16's held-out loss over the seeds."""
        return float(self.runs["bf16"].max() - self.runs["bf16"].min())

    @property
    def quality(self) -> str:
        """Whether the gap is within the tolerance: "holds", "worse" or "unclear"."""
        if self.runs.empty:
            return "unclear"
        allowed = self.tolerance * abs(self.runs["bf16"].mean())
        if not math.isfinite(self.gap) or self.gap - self.margin > allowed:
            return "worse"
        return "holds" if self.gap + self.margin <= allowed else "unclear"

    @property
    def decision(self) -> str:
        """One of "stay in BF16", "try FP8" and "switch to FP8", which needs measured speed."""
        if not self.cost or self.quality == "worse" or self.cost.speedup < WORTHWHILE:
            return "stay in BF16"
        return "switch to FP8" if self.cost.measured and self.quality == "holds" else "try FP8"

    @property
    def reason(self) -> str:
        if not self.cost:
            return "no layer is left to convert"
        quality = {
            "holds": f"the loss is within the {self.tolerance:.1%} tolerance",
            "worse": f"the loss is more than {self.tolerance:.1%} above BF16's",
            "unclear": "these runs are too few or too noisy to clear the loss",
        }[self.quality]
        fast = self.cost.speedup >= WORTHWHILE
        speed = f"a step {'is' if self.cost.measured else 'should be'} "
        speed += "faster" if fast else "slower" if self.cost.speedup < 1 else "hardly faster"
        return f"{quality}, {'and' if fast == (self.quality == 'holds') else 'but'} {speed}"

    def __repr__(self) -> str:
        count = f"{len(self.report.converted)} of {len(self.report.layers)} linear layers"
        kept = [f"{name or 'the model'} ({why})" for name, why in self.keep.items()]
        kept[4:] = [f"and {len(kept) - 4} more"] if kept[4:] else []
        lines = {
            "Verdict": f"{self.decision}: {self.reason}.",
            "Tried": f"{count} in {self.report.choice.label}.",
            "Keep in BF16": f"{'; '.join(kept) or 'no more layers than convert leaves anyway'}.",
        }
        if cost := self.cost:
            worst = self.layers.loc[self.report.converted].max()
            lines |= {
                "Worst layer": f"output error {worst['output error']:.1%}, underflow "
                f"{worst['underflow']:.1%}, saturation {worst['saturation']:.1%} (emulated).",
                "Held-out loss": f"{self.start['bf16']:.3f} to {self.runs['bf16'].mean():.3f} in "
                f"BF16, and {self.start['fp8']:.3f} to {self.runs['fp8'].mean():.3f} in FP8, over "
                f"{len(self.curves)} steps. The gap is {self.gap:+.4f} ± {self.margin:.4f} (95% "
                f"interval, {len(self.runs)} pairs); BF16's range over seeds is {self.noise:.4f}.",
                "Speed": speed_in_words(cost),
                "Memory": f"{cost.memory_ratio:.2f}× BF16's: {cost.fp8_mib:,.0f} MiB against "
                f"{cost.bf16_mib:,.0f}, {'measured' if cost.measured else 'estimated'}. "
                "Converting linears saves little: weights, gradients, optimizer state and all "
                "other activations stay as they are.",
            }
        return "\n".join(
            textwrap.fill(text, 96, initial_indent=f"{title:<15}", subsequent_indent=" " * 15)
            for title, text in lines.items()
        )


def speed_in_words(cost: Cost) -> str:
    times = f" ({cost.fp8_ms:.0f} ms against {cost.bf16_ms:.0f})" if cost.measured else ""
    wait = " A step this small may leave the GPU waiting for Python." if cost.launch_bound else ""
    step = f"for a step of {cost.tokens:,} tokens"
    return f"{cost.speedup:.2f}× eager BF16's{times} {step}, {cost.source}.{wait}"


def assess(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss = default_loss,
    *,
    engine: str = "auto",
    recipe: str | Recipe = "current",
    keep: str | Iterable[str] = (),
    keep_head: bool = True,
    steps: int = 10,
    seeds: int = 3,
    lr: float = 1e-4,
    optimizer: MakeOptimizer | None = None,
    tolerance: float = 0.01,
    tokens_per_step: int | None = None,
) -> Verdict:
    """Try FP8 on a copy of the model, where it sits. The model itself is left untouched.

    batches: two or more. The last quarter is held out, and the rest is trained on.
    loss: `loss(model, batch)`. By default a batch is token ids, (inputs, targets) or a dict.
    engine, recipe, keep, keep_head: as in `convert`.
    steps, seeds: each seed trains once in BF16 and once in FP8, on the same batches.
    lr, optimizer: AdamW's rate, or a function from the parameters to another optimizer.
    tolerance: the share by which FP8's held-out loss may exceed BF16's.
    tokens_per_step: estimate speed and memory for steps of this size. Without it they are for
        the first batch: measured if the model is on an FP8 GPU, and else estimated.
    """
    data = checked(model, batches, steps, seeds, tokens_per_step, lr=lr, tolerance=tolerance)
    if not callable(loss) or isinstance(loss, nn.Module):
        raise SettingError("loss must be a function of the model and a batch: loss(model, batch).")
    held = max(len(data) // 4, 1)
    train, held_out = data[:-held], data[-held:]
    settings = get_recipe(recipe, "fp8")
    remedy = "It holds a second copy. Pass smaller batches, or a model with fewer layers."
    with explain_out_of_memory("assessing the model", remedy), torch.enable_grad():
        copy = ModelCopy(model, loss, optimizer or partial(torch.optim.AdamW, lr=lr))
        options: dict[str, Any] = {"recipe": settings, "keep_head": keep_head}
        keep = [keep] if isinstance(keep, str) else list(keep)
        _, report = convert(copy.model, "fp8", engine, keep=keep, **options)
        with copy.seeded(0):
            work, errors, risky = inspect_layers(copy, report, train)
            _, report = convert(copy.model, "fp8", engine, keep=[*keep, *risky], **options)
            if not report.converted:
                return Verdict(report, errors, risky)
            start = {}
            for name, side in sides(report).items():
                copy.reset(*side)
                start[name] = copy.evaluate(held_out)
            if report.engine == "emulated" or tokens_per_step:
                cost = estimate(work, report.converted, tokens_per_step)
            else:
                cost = measure_cost(copy, report, train[0], work.tokens)
            runs, curves = paired_runs(copy, report, train, held_out, steps, seeds)
    return Verdict(report, errors, risky, cost, runs, curves, start, tolerance)


def checked(
    model: Any, batches: Any, steps: int, seeds: int, tokens: int | None, **positive: float
) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise SettingError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not any(weight.requires_grad and not weight.is_meta for weight in model.parameters()):
        raise SettingError("The model has no weight to train. Load or unfreeze some.")
    at_least("steps", steps, 1)
    at_least("seeds", seeds, 2)
    at_least("tokens_per_step", 1 if tokens is None else tokens, 1)
    for name, value in positive.items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise SettingError(f"{name} is {value!r}. Give a number above 0.")
    single = isinstance(batches, Tensor | Mapping | str) or not hasattr(batches, "__iter__")
    data = [] if single else list(islice(batches, MOST_BATCHES))
    if len(data) < 2:
        raise SettingError("Pass a list of two batches or more: some to train on, one to hold out.")
    return data


def inspect_layers(
    copy: ModelCopy, report: Report, batches: Sequence[Any]
) -> tuple[Workload, pd.DataFrame, dict[str, str]]:
    """Watch the unconverted copy: what a step does, what FP8 would lose, and where too much."""
    model, _ = convert(copy.model.train(), "fp32")
    linears = {name: module for name, module in model.named_modules() if is_linear(module)}

    def passes() -> None:
        for batch in batches[:PROBED_BATCHES]:
            value = copy.loss(batch, mixed=False)
            if not value.isfinite():
                raise DivergedError("The loss is not finite even without FP8. Check the batches.")
            value.backward()

    candidates = {name: linears[name] for name in report.converted}
    errors = layer_errors(candidates, passes, report.recipe)
    idle = {name: "its forward never ran" for name in candidates if name not in errors.index}
    # Without dropout a CPU keeps no attention matrices, just as a GPU keeps none.
    work = trace(model.eval(), linears, lambda: copy.loss(batches[0], mixed=False))
    return work, errors, over_limits(errors) | idle


def sides(report: Report) -> dict[str, tuple[Recipe | None, dict[str, str], str]]:
    """The arguments of `ModelCopy.reset` for each half of a pair."""
    return {"bf16": (None, report.left, "auto"), "fp8": (report.recipe, report.left, report.engine)}


def measure_cost(copy: ModelCopy, report: Report, batch: Any, tokens: int) -> Cost:
    results = []
    for side in sides(report).values():
        copy.reset(*side)
        results.append(time_and_peak(partial(copy.stepper(), batch), copy.device))
    (bf16_ms, bf16_mib), (fp8_ms, fp8_mib) = results
    others, source = copy.others_bytes / MIB, f"measured on {report.choice.device_name}"
    return Cost(bf16_ms, fp8_ms, bf16_mib - others, fp8_mib - others, tokens, True, source)


def paired_runs(
    copy: ModelCopy, report: Report, train: list[Any], held_out: list[Any], steps: int, seeds: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    finals: dict[str, list[float]] = {"bf16": [], "fp8": []}
    curves = {}
    for seed in range(seeds):
        for name, side in sides(report).items():
            copy.reset(*side)
            curves[name, seed] = copy.train(train, steps, seed)
            finals[name].append(copy.evaluate(held_out))
            if not math.isfinite(finals["bf16"][-1]):
                raise DivergedError(
                    "The BF16 run diverged, so there is nothing to compare FP8 with. "
                    "Lower lr, and keep the weights in FP32 or BF16."
                )
    steps_from_one = pd.RangeIndex(1, steps + 1, name="step")
    return pd.DataFrame(finals).rename_axis("seed"), pd.DataFrame(curves, steps_from_one)

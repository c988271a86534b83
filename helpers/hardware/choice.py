"""The one decision: from what was asked for and what the machine can run, to what will run."""

from dataclasses import dataclass

import torch

from helpers.engines.trials import Trial
from helpers.errors import NoKernelError, SettingError, UnavailableError, one_of
from helpers.hardware.capabilities import FP8_CAPABILITY, FP16_CAPABILITY
from helpers.hardware.machine import NOT_TRIED, Machine, detect, device_name
from helpers.hardware.te_probe import TRIALS
from helpers.numerics.recipes import (
    FP4_PRECISIONS,
    PLAIN_PRECISIONS,
    Recipe,
    check_precision,
    get_recipe,
)

PRECISIONS = ("auto", *PLAIN_PRECISIONS, "fp8", *FP4_PRECISIONS)
# The precisions that each engine computes.
ENGINES = {
    "torch": PLAIN_PRECISIONS,
    "emulated": ("bf16", "fp16", "fp8", *FP4_PRECISIONS),
    "te": ("bf16", "fp8", "nvfp4"),
    "fused": ("fp8",),
}
# For each target, the engines that have real FP8 kernels, and their scalings. The fused engine's
# one scaling is the target's default.
KERNELS: dict[str, dict[str, tuple[str, ...]]] = {
    "block": {"te": ("delayed", "current", "block", "mx"), "fused": ("delayed",)},
    "linear": {"te": ("current", "block", "mx"), "fused": ("current",)},
    "llama": {"fused": ("current",)},
}


@dataclass(frozen=True)
class Choice:
    """What will really run, and why."""

    device: str
    device_name: str
    precision: str
    engine: str
    reason: str
    recipe: Recipe = Recipe()

    @property
    def label(self) -> str:
        return f"{self.precision} · {self.engine} · {self.device_name}"

    def __str__(self) -> str:
        return f"{self.label}: {self.reason}"


def choose(
    precision: str = "auto",
    engine: str = "auto",
    recipe: str | Recipe | None = None,
    machine: Machine | None = None,
    *,
    target: str = "block",
    device: torch.device | None = None,
) -> Choice:
    """Resolve each "auto" to the best that works. An explicit request runs as asked, or raises.

    target: a whole "block" of the course's GPT, a drop-in "linear" layer of any model, or a
        whole "llama" decoder layer.
    device: where a model already sits. Without one, it will be built on the machine's device.
    """
    one_of("precision", precision, PRECISIONS)
    one_of("engine", engine, ("auto", *ENGINES))
    (scaling,) = KERNELS[one_of("target", target, KERNELS)]["fused"]
    machine = machine or detect()
    place = machine.device, machine.name
    if device is not None:
        place = device.type, "no device" if device.type == "meta" else device_name(device)

    first = ""
    if precision == "auto":
        precision, first = best_precision(machine, engine, scaling, target)
        if target != "block" and engine in ("auto", "torch") and precision != "fp8":
            why = "No FP8 kernel runs on this machine. precision='fp8' would emulate one."
            return Choice(*place, "fp32", "torch", why, get_recipe(None, "fp32"))
        if recipe is not None or target != "block":
            precision, first = get_recipe(recipe, "fp8").precision, ""
    recipe = get_recipe(scaling if recipe is None and precision == "fp8" else recipe, precision)
    check_precision(recipe, precision)

    obstacle = _obstacle(precision, recipe, target)
    if not obstacle and place[0] != machine.device and precision not in PLAIN_PRECISIONS:
        obstacle = f"the model is on the {place[0]}"
        if engine != "auto":
            obstacle += "; move it to the GPU first, or leave the engine to 'auto'"
        elif (later := _best_engine(machine, precision, recipe.scaling, target)[0]) != "emulated":
            obstacle += f". The {later} engine takes over when it moves to the GPU"
    if obstacle and engine == "auto":
        engine, why = "emulated", _emulated(precision, obstacle)
    elif obstacle and engine != "emulated":
        raise NoKernelError(
            f"The {engine} engine cannot be used: {obstacle}. Use engine='emulated'."
        )
    elif engine == "auto":
        engine, why = _best_engine(machine, precision, recipe.scaling, target)
    else:
        _require(machine, precision, engine, recipe.scaling, target)
        why = f"The {engine} engine was asked for."
    return Choice(*place, precision, engine, f"{first} {why}".lstrip(), recipe)


def best_precision(machine: Machine, engine: str, scaling: str, target: str) -> tuple[str, str]:
    if engine in ("emulated", "fused"):
        return "fp8", f"FP8 is what the {engine} engine is for."
    trials = {name: _runs(machine, "fp8", name, scaling, target) for name in ("te", "fused")}
    if any(trial for name, trial in trials.items() if engine in ("auto", name)):
        return "fp8", "This GPU has FP8 tensor cores."
    if engine == "te" or machine.has_bf16:
        if machine.has_fp8 and engine != "torch":
            why = trials["te"].reason
            return "bf16", f"This GPU has FP8 tensor cores, but no FP8 kernel runs ({why})."
        return "bf16", "BF16 is the narrowest format that runs on tensor cores here."
    if machine.at_least(FP16_CAPABILITY):
        return "fp16", (
            "This GPU has tensor cores for FP16 but not for BF16, which would run slowly, "
            "so it takes FP16 with loss scaling."
        )
    if machine.rocm_version:
        return "fp32", "The course has not measured AMD GPUs. precision='bf16' is faster on many."
    return "fp32", "Without NVIDIA tensor cores, a narrower format is not reliably faster."


def _obstacle(precision: str, recipe: Recipe, target: str) -> str:
    """Why only emulation can meet this request, whatever kernels the machine has."""
    if precision in PLAIN_PRECISIONS:
        native = target == "block" or precision == "fp32"
        return "" if native else f"native {precision.upper()} is a job for torch.autocast"
    if target != "block" and recipe.scaling == "delayed":
        return (
            "converted layers have kernels for recipe='current' or Recipe('current', ...), "
            "not for delayed scaling, which is what a Recipe has by default"
        )
    if recipe.needs_emulation:
        return "no kernel has this recipe"
    return ""


def _emulated(precision: str, why: str) -> str:
    return f"{precision.upper()} is emulated, with true rounding but no gain in speed: {why}."


def _best_engine(machine: Machine, precision: str, scaling: str, target: str) -> tuple[str, str]:
    name, te = precision.upper(), _runs(machine, precision, "te", scaling, target)
    fused = _runs(machine, precision, "fused", scaling, target)
    if te and not (fused and target == "linear"):  # there, TE needs extra passes over the output
        return "te", f"Transformer Engine passed its {name} trial."
    if fused:
        instead = f", and TE cannot run ({te.reason})" if target == "block" else ""
        return "fused", f"PyTorch's FP8 matmul passed its trial{instead}."
    if precision not in PLAIN_PRECISIONS:
        no_cores = precision == "fp8" and not (machine.has_fp8 or machine.rocm_version)
        why = te.reason if "te" in KERNELS[target] else machine.fused.reason
        why = "this device has no FP8 tensor cores" if no_cores else why
        return "emulated", _emulated(precision, why)
    nvidia = machine.device == "cuda" and not machine.rocm_version
    slow_bf16 = precision == "bf16" and nvidia and not machine.has_bf16
    if slow_bf16 or (precision != "fp32" and machine.device == "cpu"):
        return "emulated", (
            f"Native {name} matmuls can be very slow on this device, "
            f"so the operands are rounded to {name} and multiplied in FP32."
        )
    return "torch", f"Plain PyTorch runs {name} here."


def _runs(machine: Machine, precision: str, engine: str, scaling: str, target: str) -> Trial:
    """Whether the "te" or the "fused" engine can do this on this machine."""
    if engine not in KERNELS[target]:
        return Trial(False, "fuse=True does not use it")
    if precision not in ENGINES[engine]:
        return Trial(False, f"the {engine} engine has no {precision}")
    if precision == "fp8" and scaling not in KERNELS[target][engine]:
        return Trial(False, f"the {engine} engine has no scaling={scaling!r}")
    if engine == "fused":
        trial, needs = machine.fused, FP8_CAPABILITY
    else:
        name = _trial_name(precision, scaling)
        trial, needs = machine.recipes.get(name, NOT_TRIED), TRIALS[name][0]
    return trial or Trial(False, machine.lacks(needs) or trial.reason)


def _trial_name(precision: str, scaling: str) -> str:
    return {"mx": "mxfp8"}.get(scaling, scaling) if precision == "fp8" else precision


def _require(machine: Machine, precision: str, engine: str, scaling: str, target: str) -> None:
    """Raise, with the remedy, unless the engine can run this precision on this machine."""
    if precision not in ENGINES[engine]:
        able = " or ".join(repr(name) for name in ENGINES if precision in ENGINES[name])
        raise SettingError(
            f"The {engine} engine computes {', '.join(ENGINES[engine])}, not {precision}. "
            f"Use engine='auto' or {able}."
        )
    if engine in ("torch", "emulated"):
        return
    if engine not in KERNELS[target]:
        raise SettingError(f"The {engine} engine has no such fused layer. Use engine='auto'.")
    if precision == "fp8" and scaling not in (scalings := KERNELS[target][engine]):
        raise SettingError(
            f"The {engine} engine has {', '.join(scalings)} scaling, not {scaling!r}. "
            "Use engine='auto' or 'emulated'."
        )
    if trial := _runs(machine, precision, engine, scaling, target):
        return
    best, _ = _best_engine(machine, precision, scaling, target)
    remedy = f"Use engine={best!r}, which runs here."
    # Installing TE only helps on a GPU that it can use.
    if engine == "te" and machine.at_least(TRIALS[_trial_name(precision, scaling)][0]):
        remedy += f" Or fix the installation: {machine.te.fix}" if machine.te.fix else ""
    raise UnavailableError(
        f"The {engine} engine cannot run {precision} on {machine.name}: {trial.reason}. {remedy} "
        "`python -m helpers doctor` shows what this machine can run."
    )

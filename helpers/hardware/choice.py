"""The ladder: from what was asked for and what the machine can run, to what will run."""

from dataclasses import dataclass

from helpers.errors import SettingError, UnavailableError, one_of
from helpers.hardware.machine import FP8_CAPABILITY, NOT_TRIED, Machine, detect, too_old
from helpers.hardware.te_probe import TRIALS, Trial
from helpers.numerics.recipes import FP4_PRECISIONS, PLAIN_PRECISIONS

PRECISIONS = ("auto", *PLAIN_PRECISIONS, "fp8", *FP4_PRECISIONS)
SCALINGS = ("delayed", "current", "block", "mx", "none")  # those of FP8
# The precisions that each engine computes.
ENGINES = {
    "torch": PLAIN_PRECISIONS,
    "emulated": ("bf16", "fp16", "fp8", *FP4_PRECISIONS),
    "te": ("bf16", "fp8", "nvfp4"),
    "fused": ("fp8",),
}
# The engines that run real FP8 kernels, and the scalings that they have.
_FP8_SCALINGS = {"te": ("delayed", "current", "block", "mx"), "fused": ("delayed",)}
# The compute capability at which each format got tensor cores.
_FP16, _BF16 = (7, 0), (8, 0)


@dataclass(frozen=True)
class Choice:
    """What will really run, and why."""

    device: str
    device_name: str
    precision: str
    engine: str
    reason: str

    @property
    def label(self) -> str:
        return f"{self.precision} · {self.engine} · {self.device_name}"

    def __str__(self) -> str:
        return f"{self.label}: {self.reason}"


def choose(
    precision: str = "auto",
    engine: str = "auto",
    scaling: str = "delayed",
    machine: Machine | None = None,
) -> Choice:
    """Resolve each "auto" to the best that works. An explicit request runs as asked, or raises."""
    one_of("precision", precision, PRECISIONS)
    one_of("engine", engine, ("auto", *ENGINES))
    one_of("scaling", scaling, SCALINGS)
    machine = machine or detect()

    reasons = []
    if precision == "auto":
        precision, reason = _best_precision(machine, engine, scaling)
        reasons.append(reason)
    if engine == "auto":
        engine, reason = _best_engine(machine, precision, scaling)
    else:
        _require(machine, precision, engine, scaling)
        reason = f"The {engine} engine was asked for."
    return Choice(machine.device, machine.name, precision, engine, " ".join([*reasons, reason]))


def _best_precision(machine: Machine, engine: str, scaling: str) -> tuple[str, str]:
    if engine in ("emulated", "fused"):
        return "fp8", f"FP8 is what the {engine} engine is for."
    candidates = ("te", "fused") if engine == "auto" else (engine,)
    if engine != "torch" and any(_runs(machine, "fp8", name, scaling) for name in candidates):
        return "fp8", "This GPU has FP8 tensor cores."
    if engine == "te" or machine.at_least(_BF16):
        if machine.has_fp8 and engine != "torch":
            why = _runs(machine, "fp8", "te", scaling).reason
            return "bf16", f"This GPU has FP8 tensor cores, but no FP8 kernel runs ({why})."
        return "bf16", "BF16 is the narrowest format that runs on tensor cores here."
    if machine.at_least(_FP16):
        return "fp16", (
            "This GPU has tensor cores for FP16 but not for BF16, which would run slowly, "
            "so it takes FP16 with loss scaling."
        )
    return "fp32", "Without NVIDIA tensor cores, a narrower format is not reliably faster."


def _best_engine(machine: Machine, precision: str, scaling: str) -> tuple[str, str]:
    name = precision.upper()
    if precision in ENGINES["te"] and _runs(machine, precision, "te", scaling):
        return "te", f"Transformer Engine passed its {name} trial."
    if precision in FP4_PRECISIONS:
        why = "no engine here has kernels for it"
        if precision in ENGINES["te"]:
            why = _runs(machine, precision, "te", scaling).reason
        return "emulated", f"{name} is emulated, with true rounding but no gain in speed: {why}."
    if precision == "fp8":
        why = _runs(machine, precision, "te", scaling).reason
        if _runs(machine, precision, "fused", scaling):
            return "fused", f"PyTorch's FP8 matmul passed its trial, and TE cannot run ({why})."
        if not machine.has_fp8:
            why = "this device has no FP8 tensor cores"
        return "emulated", f"FP8 is emulated, with true rounding but no gain in speed: {why}."
    slow_bf16 = precision == "bf16" and machine.device == "cuda" and not machine.at_least(_BF16)
    if slow_bf16 or (precision != "fp32" and machine.device == "cpu"):
        return "emulated", (
            f"Native {name} matmuls can be very slow on this device, "
            f"so the operands are rounded to {name} and multiplied in FP32."
        )
    return "torch", f"Plain PyTorch runs {name} here."


def _runs(machine: Machine, precision: str, engine: str, scaling: str) -> Trial:
    """Whether an engine that computes this precision can do so on this machine."""
    if engine not in _FP8_SCALINGS:
        return Trial(True)
    if precision == "fp8" and scaling not in _FP8_SCALINGS[engine]:
        return Trial(False, f"the {engine} engine has no scaling={scaling!r}")
    if engine == "fused":
        trial, needs = machine.fused, FP8_CAPABILITY
    else:
        recipe = _recipe(precision, scaling)
        trial, needs = machine.recipes.get(recipe, NOT_TRIED), TRIALS[recipe][0]
    return trial or Trial(False, too_old(machine.capability, needs) or trial.reason)


def _recipe(precision: str, scaling: str) -> str:
    return {"mx": "mxfp8"}.get(scaling, scaling) if precision == "fp8" else precision


def _require(machine: Machine, precision: str, engine: str, scaling: str) -> None:
    """Raise, with the remedy, unless the engine can run this precision on this machine."""
    if precision not in ENGINES[engine]:
        able = " or ".join(repr(name) for name in ENGINES if precision in ENGINES[name])
        raise SettingError(
            f"The {engine} engine computes {', '.join(ENGINES[engine])}, not {precision}. "
            f"Use engine='auto' or {able}."
        )
    scalings = _FP8_SCALINGS.get(engine, SCALINGS)
    if precision == "fp8" and scaling not in scalings:
        raise SettingError(
            f"The {engine} engine has {', '.join(scalings)} scaling, not {scaling!r}. "
            "Use engine='auto' or 'emulated'."
        )
    trial = _runs(machine, precision, engine, scaling)
    if trial:
        return
    remedy = f"Use engine={_best_engine(machine, precision, scaling)[0]!r}, which runs here."
    # Installing TE only helps on a GPU that it can use.
    if engine == "te" and machine.at_least(TRIALS[_recipe(precision, scaling)][0]):
        remedy += f" Or mend the installation: {machine.te.fix}" if machine.te.fix else ""
    raise UnavailableError(
        f"The {engine} engine cannot run {precision} on {machine.name}: {trial.reason}. {remedy} "
        "`python -m helpers doctor` shows what this machine can run."
    )

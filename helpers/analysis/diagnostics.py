"""What FP8 does to a model's tensors: their scales over time, and what each cast loses."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn

from helpers.engines.emulated import EmulatedLinear
from helpers.errors import SettingError
from helpers.model.gpt import GPT
from helpers.numerics.quantizers import DelayedQuantizer, Quantizer
from helpers.numerics.scaling import amax
from helpers.randomness import private_random_state
from helpers.training.run import Run


class ScaleTrace:
    """Pass one as `train(..., on_step=trace)` to keep every tensor's amax and scale at each step.

    It only copies numbers that delayed scaling keeps anyway, and never waits for the GPU.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.steps: list[Tensor] = []

    def __call__(self, run: Run) -> None:
        states = run.model.scales()
        if not states:
            raise SettingError(
                f"{run.label} keeps no scales to trace. Use precision='fp8' with delayed scaling."
            )
        if run.model.recipe.history < 2:
            raise SettingError("A history of 1 forgets each amax at once. Use history=2 or more.")
        if len(run.losses) != len(self.steps) + 1:
            raise SettingError("This trace already holds a run. Make a new ScaleTrace for each.")
        self.names = list(states)
        newest = [state.history[-1] for state in states.values()]
        self.steps.append(torch.stack(newest + [state.scale for state in states.values()]))

    @property
    def amax(self) -> pd.DataFrame:
        """Each tensor's largest magnitude: a row per step from 1, a column per tensor."""
        return self.frame(slice(len(self.names)))

    @property
    def scale(self) -> pd.DataFrame:
        """The scale that each step used. A step chooses the next one's, so the first is unknown."""
        return self.frame(slice(len(self.names), None)).shift(1)

    def frame(self, columns: slice) -> pd.DataFrame:
        if not self.steps:
            raise SettingError("The trace is empty. Pass it to train() as on_step first.")
        values = torch.stack(self.steps)[:, columns].cpu().numpy()
        return pd.DataFrame(values, pd.RangeIndex(1, len(values) + 1, name="step"), self.names)


def cast_losses(model: nn.Module | Run, loss: Callable[[], Tensor]) -> pd.DataFrame:
    """What each `EmulatedLinear`'s casts lose in one forward and backward pass of `loss()`.

    One row for each layer and role (input, weight, grad), with:
    underflow: the share of non-zero values that became zero.
    saturation: the share of values beyond the format's range, which were clipped
        (NaN for the MX and NVFP4 recipes, where it is not counted).
    error: the norm of what rounding changed, over the tensor's norm.

    The model's scales and other buffers, its gradients and the random state are left as they were.
    TE's casts cannot be watched: count on `validation.twin(model, "fp8", "emulated")`.
    """
    model = model.model if isinstance(model, Run) else model
    layers = {name: m for name, m in model.named_modules() if isinstance(m, EmulatedLinear)}
    if not layers:
        raise SettingError(
            "The model has no emulated layers to look into. "
            "For a GPT, pass helpers.analysis.validation.twin(model, 'fp8', 'emulated')."
        )
    tallies: dict[tuple[str, str], list[dict[str, float]]] = {}

    def watch(key: tuple[str, str], cast: Quantizer, args: tuple[Tensor, bool]) -> None:
        tallies.setdefault(key, []).append(tally(cast, args[0].detach()))

    def both_passes() -> None:
        with private_random_state(next(model.parameters()).device), torch.enable_grad():
            value = loss()
            if value.requires_grad and weights:  # a frozen model has no gradients to cast
                torch.autograd.grad(value, weights, allow_unused=True)

    casts = {(name, role): c for name, layer in layers.items() for role, c in layer.casts.items()}
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with ExitStack() as restore:
        for buffer in model.buffers():
            restore.callback(buffer.copy_, buffer.clone())
        if isinstance(model, GPT) and model.is_cold():  # its priming passes must not be counted
            restore.callback(setattr, model, "primed", False)
            both_passes()
        for key, cast in casts.items():
            restore.enter_context(cast.register_forward_pre_hook(partial(watch, key)))
        both_passes()
    if not tallies:
        raise SettingError("loss() ran none of this model's emulated layers. Make it call them.")
    ran = [key for key in casts if key in tallies]
    return pd.DataFrame(
        [{"layer": name, "role": role, **summarize(tallies[name, role])} for name, role in ran]
    )


def tally(cast: Quantizer, x: Tensor) -> dict[str, float]:
    """Counts and sums for one cast, made before it moves its scale."""
    rounded = cast.forward(x, False)  # not cast(x), which would call the hook again
    # A scale taken from the tensor itself always fits it, unless the scale is rounded too.
    clipped = torch.tensor(0.0 if cast.recipe.scaling in ("current", "block") else torch.nan)
    if isinstance(cast, DelayedQuantizer):
        # The value that set the scale can land one FP32 rounding above the top.
        clipped = x.abs() * cast.scale > cast.format.max * (1 + 1e-6)
    elif cast.recipe.scaling == "none":
        clipped = x.abs() > cast.format.max
    return {
        "amax": amax(x).item(),
        "values": x.numel(),
        "nonzero": (x != 0).sum().item(),
        "flushed": ((x != 0) & (rounded == 0)).sum().item(),
        "clipped": clipped.sum().item(),
        "signal": x.norm().item() ** 2,
        "noise": (rounded - x).norm().item() ** 2,
    }


def summarize(calls: list[dict[str, float]]) -> dict[str, float]:
    """A layer may run more than once in a pass."""
    total = {name: sum(call[name] for call in calls) for name in calls[0]}
    return {
        "amax": max(call["amax"] for call in calls),
        "underflow": total["flushed"] / max(total["nonzero"], 1),
        "saturation": total["clipped"] / max(total["values"], 1),
        "error": (total["noise"] / total["signal"]) ** 0.5 if total["signal"] else 0.0,
    }

"""What FP8 would do to each linear layer of any model, given that layer's true operands."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from helpers.analysis.diagnostics import summarize, tally
from helpers.conversion.linears import make_casts, matrix
from helpers.numerics.quantizers import Quantizer
from helpers.numerics.recipes import Recipe

# A layer that passes any of these is better left in BF16. They are rules of thumb: on
# well-behaved tensors FP8's errors are 4% to 6%, and almost nothing is flushed or clipped.
LIMITS = {
    "output error": 0.10,
    "input grad error": 0.20,
    "weight grad error": 0.20,
    "underflow": 0.05,
    "saturation": 0.01,
}


@dataclass(frozen=True)
class Call:
    """One use of a linear layer in a training step."""

    name: str
    rows: int
    inputs: int
    outputs: int
    input_grad: bool
    weight_grad: bool
    weight_bytes: int = 4
    recomputed: bool = False  # by activation checkpointing

    @property
    def share(self) -> float:
        """The part of a layer's three matmuls that it runs. A frozen one may run only the first."""
        return (1 + self.recomputed + self.input_grad + self.weight_grad) / 3


def on_each_call(layers: dict[str, nn.Module], see: Callable[..., None]) -> list[RemovableHandle]:
    """Hooks that pass the name, the layer, its input as a matrix and its output to `see`."""

    def hook(
        name: str,
        layer: nn.Module,
        args: tuple[Tensor, ...],
        kwargs: dict[str, Tensor],
        out: object,
    ) -> None:
        x = (*args, *kwargs.values())[0]
        if isinstance(out, Tensor) and x.numel():
            see(name, layer, x.reshape(-1, x.shape[-1]), out)

    return [
        layer.register_forward_hook(partial(hook, name), with_kwargs=True, prepend=True)
        for name, layer in layers.items()
    ]


def row_error(value: Tensor, reference: Tensor) -> float:
    """The relative error of a row, on average. One norm over all would see only the outliers."""
    sizes = reference.norm(dim=1)
    errors = (value - reference).norm(dim=1)[sizes > 0] / sizes[sizes > 0]
    return errors.mean().item() if len(errors) else 0.0


def layer_errors(
    layers: dict[str, nn.Module], passes: Callable[[], object], recipe: Recipe
) -> pd.DataFrame:
    """A row for each layer that ran, with the columns of `LIMITS`, each at its worst.

    `passes` runs the unconverted model forward and backward, so that no layer is blamed for the
    rounding of those before it. Underflow and saturation are those of the worst operand.
    """
    casts = {name: make_casts(recipe).to(matrix(layer).device) for name, layer in layers.items()}
    seen: dict[str, list[dict[str, float]]] = defaultdict(list)

    def cast(name: str, role: str, x: Tensor) -> tuple[Tensor, Tensor]:
        quantizer = casts[name][role]
        assert isinstance(quantizer, Quantizer)
        lost = summarize([tally(quantizer, x)])
        seen[name].append({key: lost[key] for key in ("underflow", "saturation")})
        rounded = quantizer(x, True)
        return rounded, quantizer.down_columns(x, rounded)

    def forward(name: str, layer: nn.Module, rows: Tensor, out: Tensor) -> None:
        x, w = rows.detach().float(), matrix(layer).detach().float()
        with torch.autocast(x.device.type, enabled=False):
            (xq, x_down), (wq, w_down) = cast(name, "input", x), cast(name, "weight", w)
            seen[name].append({"output error": row_error(xq @ wq.T, x @ w.T)})
        needs = rows.requires_grad, layer.weight.requires_grad

        def backward(grad: Tensor) -> None:
            g = grad.reshape(len(x), -1).float()
            gq, g_down = cast(name, "grad", g)
            if needs[0]:
                seen[name].append({"input grad error": row_error(gq @ w_down, g @ w)})
            if needs[1]:
                seen[name].append({"weight grad error": row_error(g_down.T @ x_down, g.T @ x)})

        if out.requires_grad:
            # On the base of a view, since a hook on the view is lost if it is changed in place.
            (out if out._base is None else out._base).register_hook(backward)

    hooks = on_each_call(layers, forward)
    try:
        passes()
    finally:
        for hook in hooks:
            hook.remove()
    worst = {name: pd.DataFrame(seen[name]).max() for name in layers if name in seen}
    return pd.DataFrame(worst, index=list(LIMITS), dtype=float).T.rename_axis("layer")


def over_limits(errors: pd.DataFrame) -> dict[str, str]:
    """The layers to keep in BF16, each with its reason."""
    reasons = {
        str(name): [f"{key} {row[key]:.0%}" for key, limit in LIMITS.items() if row[key] > limit]
        for name, row in errors.iterrows()
    }
    return {name: ", ".join(found) for name, found in reasons.items() if found}

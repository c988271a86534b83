"""A `te.Linear` and an `EmulatedLinear`, fed the same drifting, spiking tensors step by step."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from helpers.analysis.measure import relative_error
from helpers.engines.emulated import EmulatedLinear
from helpers.numerics.recipes import Recipe

if TYPE_CHECKING:
    import transformer_engine.pytorch as te

WIDTH, STEPS = 256, 60
RECIPE = Recipe(margin=1, history=8)


def sequence() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each step's input, weight and output gradient, drawn on the CPU from a fixed seed.

    The first gradient is too small for the starting scale of 1. Inputs spike at step 20, and
    gradients at step 40.
    """
    generator = torch.Generator().manual_seed(0)
    weight = 0.02 * torch.randn(WIDTH, WIDTH, generator=generator)
    for step in range(STEPS):
        x, change, grad = torch.randn(3, WIDTH, WIDTH, generator=generator)
        weight = weight + 0.005 * change
        x = x * 1.03**step * (30 if step == 20 else 1)
        grad = grad * 1e-6 * math.exp(math.sin(-step / 6)) * (100 if step == 40 else 1)
        yield x, weight, grad


def results(
    layer: "te.Linear | EmulatedLinear",
    step: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
) -> dict[str, Tensor]:
    with torch.no_grad():
        layer.weight.copy_(weight)
    layer.weight.grad = None
    x = x.to(layer.weight.device, copy=True).requires_grad_()
    output = step(x, grad.to(x.device))
    assert x.grad is not None and layer.weight.grad is not None
    return {"output": output, "input_grad": x.grad, "weight_grad": layer.weight.grad}


def follow(layer: "te.Linear", te_step: Callable[[Tensor, Tensor], Tensor]) -> dict[str, object]:
    """Feed the sequence to `te_step(x, grad)`, which runs `layer` both ways and returns its output.

    A row holds the amaxes that TE saw in one step, and the scales that it then chose for the next.
    """
    from helpers.engines.te import te_scales

    emulated = EmulatedLinear(WIDTH, WIDTH, bias=False, recipe=RECIPE)

    def emulated_step(x: Tensor, grad: Tensor) -> Tensor:
        output = emulated(x)
        output.backward(grad)
        return output

    rows = []
    for x, weight, grad in sequence():
        real = results(layer, te_step, x, weight, grad)
        ours = results(emulated, emulated_step, x, weight, grad)
        exact = {"output": x @ weight.T, "input_grad": grad @ weight, "weight_grad": grad.T @ x}
        state = te_scales(layer)
        rows.append(
            {
                "amax": {role: s.history[-1].item() for role, s in state.items()},
                "scale": {role: s.scale.item() for role, s in state.items()},
                "emulated_scale": {role: s.scale.item() for role, s in emulated.scales().items()},
                "emulated_error": {name: error(ours[name], real[name]) for name in real},
                "fp8_error": {name: error(real[name], exact[name]) for name in real},
            }
        )
    return {"margin": RECIPE.margin, "history": RECIPE.history, "steps": rows}


def error(value: Tensor, reference: Tensor) -> float:
    """The relative error, to four digits. Two tensors of zeros agree."""
    if not (value.any().item() or reference.any().item()):
        return 0.0
    return float(f"{relative_error(value, reference):.4g}")

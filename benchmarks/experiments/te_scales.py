"""TE's delayed scales beside the emulated ones, as notebook 3 follows them."""

from typing import Any

from torch import Tensor

from helpers.experiments.te_scales import RECIPE, WIDTH, follow


def measure() -> dict[str, Any]:
    import transformer_engine.pytorch as te

    from helpers.engines.te import te_recipe

    layer, recipe = te.Linear(WIDTH, WIDTH, bias=False), te_recipe(RECIPE)

    def te_step(x: Tensor, grad: Tensor) -> Tensor:
        with te.autocast(enabled=True, recipe=recipe):
            output = layer(x)
        output.backward(grad)
        return output

    return follow(layer, te_step)

"""The model, training loop and measurements that the FP8 course's notebooks share."""

from typing import TYPE_CHECKING

from helpers import hardware as hardware  # it must load cuDNN before anything imports TE
from helpers.lazy import add_former_modules, lookup

if TYPE_CHECKING:  # for editors and mypy
    from helpers.assessment.forecasting import forecast as forecast
    from helpers.assessment.trial import assess as assess
    from helpers.conversion.converter import convert as convert
    from helpers.data.corpus import course_text as course_text
    from helpers.data.synthetic import held_out_prompts as held_out_prompts
    from helpers.data.synthetic import reversal_task as reversal_task
    from helpers.data.text import load_text as load_text
    from helpers.hardware.machine import detect as detect
    from helpers.model.generation import generate as generate
    from helpers.model.gpt import build_model as build_model
    from helpers.numerics.formats import FORMATS as FORMATS
    from helpers.numerics.formats import round_to as round_to
    from helpers.numerics.recipes import Recipe as Recipe
    from helpers.numerics.schemes import fake_quantize as fake_quantize
    from helpers.shipping.comparison import compare as compare
    from helpers.shipping.exporting import export as export
    from helpers.sizes import SIZES as SIZES
    from helpers.sizes import Size as Size
    from helpers.sizes import get_size as get_size
    from helpers.training.lean import lean_optimizer as lean_optimizer
    from helpers.training.loop import evaluate as evaluate
    from helpers.training.loop import train as train
    from helpers.training.run import Run as Run
    from helpers.training.saving import load_run as load_run

HOMES = {
    "FORMATS": "numerics.formats",
    "Recipe": "numerics.recipes",
    "Run": "training.run",
    "SIZES": "sizes",
    "Size": "sizes",
    "assess": "assessment.trial",
    "build_model": "model.gpt",
    "compare": "shipping.comparison",
    "convert": "conversion.converter",
    "course_text": "data.corpus",
    "detect": "hardware.machine",
    "evaluate": "training.loop",
    "export": "shipping.exporting",
    "fake_quantize": "numerics.schemes",
    "forecast": "assessment.forecasting",
    "generate": "model.generation",
    "get_size": "sizes",
    "held_out_prompts": "data.synthetic",
    "lean_optimizer": "training.lean",
    "load_run": "training.saving",
    "load_text": "data.text",
    "reversal_task": "data.synthetic",
    "round_to": "numerics.formats",
    "train": "training.loop",
}
__all__ = list(HOMES)
__getattr__ = lookup(__name__, HOMES)
add_former_modules()


def __dir__() -> list[str]:
    return sorted({*globals(), *HOMES})

"""Names that are imported when they are first used, so that a notebook loads only what it needs.

The same lookup opens old pickles, which name each class by the module that it was in then.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

# The first release's modules: where their classes are now, and those that a pickle can name.
MOVED_CLASSES = {
    "conversion": ("conversion.report", "Layer", "Report"),
    "data": ("data.batches", "Data"),
    "engines.linears": ("conversion.linears", "SeededQuantizer", "blank"),
    "formats": ("numerics.formats", "Format"),
    "ladder": ("hardware.choice", "Choice"),
    "model": ("model.gpt", "GPT"),
    "quantizers": (
        *("numerics.quantizers", "Quantizer", "CurrentQuantizer", "DelayedQuantizer"),
        *("BlockQuantizer", "SmallBlockQuantizer"),
    ),
    "recipes": ("numerics.recipes", "Recipe"),
    "run": ("training.run", "Run"),
    "scaling": ("numerics.scaling", "DelayedScale"),
}


def lookup(module: str, homes: dict[str, str] | None = None) -> Callable[[str], object]:
    """A module's `__getattr__`. It finds the names in `homes`, moved classes, and submodules."""
    home, *classes = MOVED_CLASSES.get(module.removeprefix("helpers."), ("",))
    known = dict.fromkeys(classes, home) | (homes or {})

    def find(name: str) -> object:
        if name in known:
            return getattr(import_module(f"helpers.{known[name]}"), name)
        if "__path__" in vars(sys.modules[module]) and find_spec(f"{module}.{name}"):
            return import_module(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def add_former_modules() -> None:
    """Those that are gone. The others are folders now, whose `__init__` calls `lookup`."""
    for name in MOVED_CLASSES.keys() - {"conversion", "data", "model"}:
        former = sys.modules[f"helpers.{name}"] = ModuleType(f"helpers.{name}")
        vars(former)["__getattr__"] = lookup(former.__name__)

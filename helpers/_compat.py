"""Released names, served from where the code is today. Nothing else in the course uses them.

Importing `helpers` adds an import hook that applies the two tables below, so programs and pickles
that were written against an earlier release keep working. tests/test_compat.py lists their names.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A released module, and the modules that hold its names now.
MOVED = {
    "blocks": ["numerics.microscaling"],
    "checkpoint": ["training.checkpoint"],
    "commands.train": ["commands.training"],
    "compiled": ["numerics.compiled"],
    "conversion": ["conversion.converter"],
    "corpus": ["data.corpus"],
    "costs": ["serving.costs"],
    "data": ["data.batches"],
    "diagnostics": ["analysis.diagnostics"],
    "distributed": ["training.distributed"],
    "engines.linears": ["conversion.linears"],
    "formats": ["numerics.formats"],
    "generation": ["model.generation"],
    "hardware": ["hardware.machine"],
    "interrupt": ["training.interrupt"],
    "ladder": ["hardware.choice"],
    "measure": ["analysis.measure"],
    "memory": ["analysis.memory"],
    "model": ["model.gpt"],
    "optimizers": ["training.optimizers"],
    "pretrained": ["serving.pretrained"],
    "quantizers": ["numerics.quantizers"],
    "recipes": ["numerics.recipes"],
    "run": ["training.run"],
    "saving": ["training.saving"],
    "scaling": ["numerics.scaling"],
    "schemes": ["numerics.schemes"],
    "serving": ["serving.precisions"],
    "state": ["training.state"],
    "step": ["training.step"],
    "synthetic": ["data.synthetic"],
    "te_probe": ["hardware.te_probe", "engines.trials"],
    "text": ["data.text"],
    "training": ["training.loop"],
    "validation": ["analysis.validation"],
}

# Released names, and today's. Under "module" are that module's names, where "other:name" is in
# another module. Under "module:function" are its keywords. Under "module:Class" are its
# attributes, which are also its constructor's keywords and the keys of its pickles.
RENAMED = {
    "conversion": {
        "plan": "_compat:plan",
        "detect": "hardware.choice:detect",
        "device_name": "hardware.choice:device_name",
    },
    "ladder": {"choose": "_compat:choose_by_scaling", "SCALINGS": "_compat:FP8_SCALINGS"},
    "model": {"choose_for": "hardware.choice:choose"},
    "plots.detection": {"ladder": "generations"},
    "compiled": {"detect": "hardware.machine:detect"},
}

# Released definitions that today's code has no use for.

FP8_SCALINGS = ("delayed", "current", "block", "mx", "none")


def choose_by_scaling(
    precision: str = "auto", engine: str = "auto", scaling: str = "delayed", machine: Any = None
) -> Any:
    choice = load("hardware.choice")
    load("errors").one_of("scaling", scaling, FP8_SCALINGS)
    if precision == "auto" and scaling != "delayed":
        precision, _ = choice.best_precision(machine or choice.detect(), engine, scaling, "block")
    recipes = {"fp8": choice.Recipe(scaling), "fp4": "naive-fp4"}
    return choice.choose(precision, engine, recipes.get(str(precision)), machine)


def plan(model: Any, precision: str, engine: str, recipe: Any) -> tuple[Any, Any]:
    device = load("conversion.converter").device_of(model)
    choose = load("hardware.choice").choose
    choice = choose(precision, engine, recipe, target="linear", device=device)
    return choice, choice.recipe


# The import hook.


def load(path: str) -> Any:
    return importlib.import_module(f"helpers.{path}")


def locate(path: str, name: str) -> tuple[ModuleType, str] | None:
    """The module that holds a released name now, and what it is called there."""
    if today := RENAMED.get(path, {}).get(name):
        home, _, today = today.rpartition(":")
        return load(home or path), today
    module = sys.modules[f"helpers.{path}"]
    if name.startswith("__") or name in vars(module):
        return None
    if hasattr(module, "__path__") and PathFinder.find_spec(name, module.__path__):
        return None  # a folder's own module, which Python is about to import
    homes = map(load, MOVED.get(path, []))
    return next(((home, name) for home in homes if name in vars(home)), None)


class Released(ModuleType):
    """A module whose released names are read, and patched, where they are now."""

    def __getattr__(self, name: str) -> Any:
        path = self.__name__.removeprefix("helpers.")
        if name == "__all__":  # for `import *`
            return [name for name in dir(self) if not name.startswith("_")]
        if found := locate(path, name):
            return getattr(*found)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if found := locate(self.__name__.removeprefix("helpers."), name):
            vars(self).setdefault(f"__before_{name}", []).append(getattr(*found))
            setattr(*found, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """This is how `mock.patch` undoes a patch of a name that the module does not hold."""
        found = locate(self.__name__.removeprefix("helpers."), name)
        if found and (before := vars(self).get(f"__before_{name}")):
            setattr(*found, before.pop())
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        path = self.__name__.removeprefix("helpers.")
        moved = (name for home in MOVED.get(path, []) for name in vars(load(home)))
        return sorted({*vars(self), *RENAMED.get(path, {}), *moved})


def translate(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """Where both are given, as `dataclasses.replace` does, the released name wins."""
    others = {name: value for name, value in values.items() if name not in names}
    return others | {names[name]: values[name] for name in names.keys() & values.keys()}


def accepting(function: Callable[..., Any], names: dict[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **(translate(kwargs, names) if kwargs else kwargs))

    return call


def alias_members(kind: Any, names: dict[str, str]) -> None:
    for released, today in names.items():
        read, write = (
            lambda self, name=today: getattr(self, name),
            lambda self, value, name=today: setattr(self, name, value),
        )
        setattr(kind, released, property(read, write))
    if issubclass(kind, tuple):
        kind.__new__ = accepting(kind.__new__, names)  # type: ignore[method-assign]
        return
    kind.__init__ = accepting(kind.__init__, names)
    restore = getattr(kind, "__setstate__", lambda self, state: vars(self).update(state))
    kind.__setstate__ = lambda self, state: restore(self, translate(state, names))


def add_released_names(module: ModuleType) -> None:
    path = module.__name__.removeprefix("helpers.")
    for key, names in RENAMED.items():
        home, _, name = key.partition(":")
        if home == path and name:
            if isinstance(definition := getattr(module, name), type):
                alias_members(definition, names)
            else:
                setattr(module, name, accepting(definition, names))
    if path in MOVED or path in RENAMED:
        module.__class__ = Released


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        add_released_names(module)


class Finder:
    def find_spec(self, name: str, folders: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        if package != "helpers" or path not in {key.split(":")[0] for key in (*MOVED, *RENAMED)}:
            return None
        spec = PathFinder.find_spec(name, folders) or ModuleSpec(name, None)  # or an empty module
        spec.loader = Loader(name, spec.origin or "")
        return spec


def released_module(name: str) -> ModuleType:
    """`helpers.recipes` and its like needed no import of their own."""
    if name not in MOVED:
        raise AttributeError(f"module 'helpers' has no attribute {name!r}")
    return load(name)


sys.meta_path.insert(0, Finder())

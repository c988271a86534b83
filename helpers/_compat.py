"""Released names, served from where the code is today.

Importing `helpers` adds an import hook that applies the two tables below, so programs and pickles
that were written against an earlier release keep working. tests/test_compat.py lists their names.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

# A released module, and the modules that hold its names now.
MOVED = {
    "blocks": ["numerics.microscaling"],
    "checkpoint": ["training.checkpoint"],
    "commands.train": ["commands.training"],
    "compiled": ["numerics.compiled"],
    "conversion": [f"conversion.{n}" for n in ("converter", "selection", "roles", "report")],
    "corpus": ["data.corpus"],
    "costs": ["serving.costs"],
    "data": ["data.batches"],
    "diagnostics": ["analysis.diagnostics"],
    "distributed": ["training.distributed"],
    "engines.linears": ["conversion.linears", "conversion.mixins"],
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
    "schemes": ["numerics.schemes", "numerics.microscaling"],
    "serving": ["serving.precisions", "serving.scores"],
    "state": ["training.state"],
    "step": ["training.step"],
    "synthetic": ["data.synthetic"],
    "te_probe": ["hardware.te_probe", "engines.trials"],
    "text": ["data.text"],
    "training": ["training.loop"],
    "validation": ["analysis.validation"],
}

TRIAL = "assess checked inspect_layers sides paired_runs MOST_BATCHES PROBED_BATCHES"
# Released names, and today's. Under "module" are that module's names, where "other:name" is in
# another module. Under "module:function" are its keywords. Under "module:Class" are its
# attributes, which are also its constructor's keywords and the keys of its pickles.
RENAMED = {
    "assessment.verdict": {
        **{name: f"assessment.trial:{name}" for name in TRIAL.split()},
        "measure_cost": "_compat:measure_cost",
    },
    "benchmark": {name: f"benchmark.comparison:{name}" for name in ("PROFILED", "ratios")},
    "commands.report": {"loss": "_compat:loss_table"},
    "conversion": {
        "oddity": "conversion.selection:why_not_plain",
        "plan": "_compat:plan",
        "detect": "hardware.choice:detect",
        "device_name": "hardware.choice:device_name",
    },
    "engines.emulated:EmulatedBlock": {"kept": "in_bf16"},
    "engines.fp8_ops": {
        "cast_gradient": "cast_and_transpose",
        "rebuild_gelu": "_compat:rebuild_gelu",
        "DTYPES": "engines.fp8_tensors:DTYPES",
    },
    "engines.fp8_tensors:Norm": {"normal": "normalized", "gain": "weight", "shift": "bias"},
    "engines.fp8_ops:cast_and_transpose": {"gelu_of": "gelu_input"},
    "engines.fp8_ops:gelu_cast": {"kept": "gelu_input", "kept_slot": "gelu_slot"},
    "engines.fp8_ops:launch_cast": {"kept": "gelu_input"},
    "engines.fp8_ops:matmul": {"fast": "fast_accum"},
    "engines.fp8_ops:norm_cast": {"gain": "weight", "shift": "bias"},
    "engines.fp8_ops:update_scales": {"tops": "limits"},
    "engines.fused": {n: f"engines.fp8_ops:{n}" for n in ("output", "input_grad", "weight_grad")},
    "engines.fused:FusedBlock": {
        **{name: f"delayed.{name}" for name in ("scale", "history", "dtypes", "slots", "end_step")},
        "tops": "delayed.limits",
    },
    "engines.linears": {"blank": "_compat:blank", "converted_class": "_compat:converted_class"},
    "engines.plain:Block": {"then": "linear_after"},
    "engines.te:TEBlock": {"kept": "in_bf16"},
    "engines.te_linear": {"shell": "weightless_linear"},
    "experiments.throughput:fp8_matmul": {"fast": "fast_accum"},
    "numerics.recipes:Recipe": {"fast": "compiled"},
    "plots.benchmark": {"ladder": "memory_steps"},
    "text": {"SAMPLE": "_compat:TEXT_SAMPLE"},
    "training.saving:Store": {"unsaved": "slot.checkpoint"},
    "ladder": {"choose": "_compat:choose_by_scaling", "SCALINGS": "_compat:FP8_SCALINGS"},
    "model": {"choose_for": "hardware.choice:choose"},
    "plots.detection": {"ladder": "generations"},
    "commands.install_te": {"hardware": "machine"},
    "compiled": {"detect": "hardware.machine:detect"},
}
# Names that checkpoints and recorded results keep, so that their formats stay as they are.
STORED = {"compiled": "fast", "run_id": "sitting"}


def stored(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {STORED.get(name, name): value for name, value in pairs}


# Released definitions that today's code has no use for.

FP8_SCALINGS = ("delayed", "current", "block", "mx", "none")
TEXT_SAMPLE = 2**16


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


def measure_cost(copy: Any, report: Any, batch: Any, tokens: int) -> Any:
    return load("assessment.options").measured(copy, report, batch, tokens)["fp8-linears"]


def loss_table() -> str:
    return load("commands.report").by_case(lambda row: f"{row['loss']:.2f}")


def rebuild_gelu(kept: Any, slot: Any) -> Any:
    ops = load("engines.fp8_ops")
    out = ops.empty_transpose(kept.data, slot, *kept.data.shape)
    ops.launch_cast(slot._replace(amax=None), None, None, out.data, gelu_input=kept)
    return out


def converted_class(original: type) -> type:
    return load("conversion.mixins").mixed_class(original, load("conversion.linears").Converted)


def blank(original: type) -> Any:
    return object.__new__(converted_class(original))


def with_delayed_scales(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled `FusedBlock` of the first release holds its scales itself."""
    if "tops" in state.get("_buffers", ()):
        fused = load("engines.fused")
        delayed = state["_modules"]["delayed"] = fused.DelayedScales(fused.TENSORS, state["recipe"])
        delayed._buffers, state["_buffers"] = translate(state["_buffers"], {"tops": "limits"}), {}
        del state["dtypes"]
    return state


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
        current = names.keys().isdisjoint(kwargs)
        return function(*args, **(kwargs if current else translate(kwargs, names)))

    return call


def assign(path: str, owner: Any, value: Any) -> None:
    *parents, name = path.split(".")
    setattr(functools.reduce(getattr, parents, owner), name, value)


def alias_members(kind: Any, names: dict[str, str]) -> None:
    for released, today in names.items():
        setattr(kind, released, property(attrgetter(today), functools.partial(assign, today)))
    if issubclass(kind, tuple):
        kind.__new__ = accepting(kind.__new__, names)  # type: ignore[method-assign]
        return
    kind.__init__ = accepting(kind.__init__, names)
    restore = getattr(kind, "__setstate__", lambda self, state: self.__dict__.update(state))
    kind.__setstate__ = lambda self, old: restore(self, translate(with_delayed_scales(old), names))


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

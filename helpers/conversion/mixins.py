"""Change what a module does by mixing a class into its own. The object itself stays the same.

So its parameters, their names and its hooks are untouched, and `isinstance` checks still pass.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, SupportsIndex

from torch import nn

from helpers.hardware.choice import choose


class Mixin(nn.Module):
    original: type[nn.Module]  # the class that it was mixed into
    mixin: type["Mixin"]
    prefix: ClassVar[str] = ""  # of the class's name, which transformers and FSDP go by
    attributes: ClassVar[tuple[str, ...]] = ()  # what it adds to the module
    paused = False  # see `without_fp8`

    def before_restoring(self) -> None:
        """Undo any change to the module's parameters."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return blank, (self.original, self.mixin), self.__getstate__()  # pickle cannot name it


class Fp8Module(Mixin):
    """A module that rounds. It runs its engine's kernels on the GPU, and is emulated elsewhere."""

    attributes: ClassVar[tuple[str, ...]] = ("engine", "automatic")
    engine: str
    automatic = False  # whether the engine is the best of this machine, and not one asked for

    def best_engine(self) -> str:
        return choose("fp8", target="llama").engine

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.automatic:  # it may have been pickled on another machine
            self.engine = self.best_engine()


def is_active(module: nn.Module, mixin: type[Mixin]) -> bool:
    """A wrapper around a mixin's `forward`, such as Accelerate's, still calls it after an undo."""
    return isinstance(module, mixin) and not module.paused


@contextmanager
def without_fp8(model: nn.Module) -> Iterator[None]:
    """Inside, a converted model computes what it would if the conversion were undone."""
    modules = [module for module in model.modules() if isinstance(module, Mixin)]
    try:
        for module in modules:
            module.paused = True
        yield
    finally:
        for module in modules:
            del module.paused


@functools.cache
def mixed_class(original: type, mixin: type) -> type:
    members = {"original": original, "mixin": mixin, "__module__": original.__module__}
    return type(getattr(mixin, "prefix", "") + original.__name__, (mixin, original), members)


def blank(original: type, mixin: type) -> nn.Module:
    return object.__new__(mixed_class(original, mixin))


def own_class(module: nn.Module) -> type:
    """The class that the module has without a conversion."""
    return vars(type(module)).get("original", type(module))


def plain_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What the module computes without a conversion, even if FSDP's class is on top."""
    return getattr(type(module), "original", type(module)).forward(module, *args, **kwargs)


def is_sharded(module: nn.Module) -> bool:
    """`fully_shard` puts a class of its own on top of the module's."""
    return type(module).__name__.startswith("FSDP")


def is_pretrained(module: nn.Module) -> bool:
    """Whether this is a whole model from transformers, and not a part or a wrapper of one."""
    return hasattr(type(module), "base_model_prefix")


def is_adapted(module: nn.Module) -> bool:
    """Whether this is one of peft's layers: an adapter, or its trained copy of a whole module."""
    return hasattr(type(module), "adapter_layer_names")


def forward_name(module: nn.Module) -> str:
    """The hook of a `device_map` takes the place of `forward`, and calls `_old_forward`."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def has_own_forward(module: nn.Module) -> bool:
    """Whether something has replaced `forward` on this object. Putting it back does not count."""
    forward = vars(module).get(forward_name(module))
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def set_class(module: Any, kind: Any) -> None:
    """If the object holds its old class's `forward` itself, that must change too."""
    name, replaced = forward_name(module), has_own_forward(module)
    module.__class__ = kind
    # On Python 3.13.0, torch 2.11 reruns stale compiled code unless this dict changes too.
    module._parameters[""] = None
    del module._parameters[""]
    if not replaced:
        vars(module).pop(name, None)
        if name != "forward":
            vars(module)[name] = kind.forward.__get__(module)


def mix_in(module: nn.Module, mixin: type, **attributes: object) -> None:
    """The attributes are no children or buffers: they stay out of the state_dict."""
    restore(module)
    original: type = type(module)
    set_class(module, mixed_class(original, mixin))
    vars(module).update(attributes)


def restore(layer: nn.Module) -> None:
    if isinstance(layer, Mixin):
        layer.before_restoring()
        for name in layer.attributes:
            vars(layer).pop(name, None)
        kind: Any = type(layer)
        if "original" in vars(kind):
            set_class(layer, kind.original)
        else:  # a parametrization has since put a class of its own on top
            kind.__bases__ = (kind.original,)

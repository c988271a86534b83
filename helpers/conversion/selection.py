"""Which of a model's linear layers to leave as they are, and why."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from helpers.conversion.linears import conv1d_class
from helpers.conversion.mixins import Mixin, has_own_forward
from helpers.conversion.roles import heads, is_adapter, is_linear, is_router
from helpers.conversion.user_code import patched_class
from helpers.engines.emulated import EmulatedBlock
from helpers.engines.plain import Block, Linear
from helpers.errors import SettingError
from helpers.numerics.recipes import Recipe

REQUESTED = "kept on request"
SHARDED = "its weight is sharded; convert before fully_shard"
DEQUANTIZE = (
    "load it in transformers 5.23 or newer, with "
    "quantization_config=transformers.CompressedTensorsConfig(dequantize=True)"
)
CASTING = {"torch", "nn", "functional", "F", "linear", "matmul", "super", "forward"}
CASTING |= {"weight", "bias", "T", "t", "to", "type_as", "dtype"}


def shape_of(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Linear):  # reading a parametrized weight can change its state
        return layer.out_features, layer.in_features
    return layer.nf, layer.nx


def is_quantized(model: nn.Module) -> bool:
    """Whether it was loaded from an FP8 folder as it is, to emulate a server."""
    in_fp8 = any(weight.dtype == torch.float8_e4m3fn for weight in model.parameters())
    return in_fp8 or any("quantization_scheme" in vars(module) for module in model.modules())


def why_not_aligned(layer: nn.Module, recipe: Recipe) -> str:
    (outputs, inputs), multiple = shape_of(layer), 32 if recipe.scaling in ("mx", "nvfp4") else 16
    if inputs % multiple or outputs % multiple or not inputs * outputs:
        return f"its widths, {inputs} and {outputs}, are not both multiples of {multiple}"
    return ""


def reasons_to_leave(
    model: nn.Module, layers: Mapping[str, nn.Module], keep: str | Iterable[str], keep_head: bool
) -> dict[str, str]:
    reasons: dict[str, list[str]] = {name: [] for name in layers}
    for name in matching(model, layers, keep):
        reasons[name].append(REQUESTED)
    for name in heads(model, layers) if keep_head else ():
        reasons[name].append("output head")
    for name, layer in layers.items():
        if is_adapter(name):
            reasons[name].append("a LoRA adapter, which keeps its own precision")
        elif is_router(model, name, shape_of(layer)[0]):
            reasons[name].append("a router: rounding would send some tokens to other experts")
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for name, layer in layers.items():
        if why := why_not_plain(layer):
            reasons[name].append(why)
        elif owners[id(layer.weight)] > 1:
            names = model.named_parameters(remove_duplicate=False)
            others = [n for n, p in names if p is layer.weight and n != f"{name}.weight"]
            reasons[name].append(f"weight tied to {others[0]}")
        if name and bypassed(model, name):
            reasons[name].append("its parent uses the weight and bypasses its forward")
    return {name: "; ".join(found) for name, found in reasons.items()}


def named_by(pattern: object, names: Collection[str]) -> list[str]:
    """A name may hold `[`, `*` or `?` itself, so an exact name comes before a pattern."""
    if not isinstance(pattern, str):
        return []
    return [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]


def matching(
    model: nn.Module, layers: Mapping[str, nn.Module], keep: str | Iterable[str]
) -> list[str]:
    patterns = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    modules = dict(model.named_modules(remove_duplicate=False))
    kept: set[nn.Module] = set()
    for pattern in patterns:
        names = named_by(pattern, modules)
        inside = {m for name in names for m in modules[name].modules() if is_linear(m)}
        if not inside:
            raise SettingError(
                f"keep={pattern!r} matches no linear layer. "
                f"Use names from model.named_modules(), such as {next(iter(layers), '')!r}."
            )
        kept |= inside
    return [name for name, layer in layers.items() if layer in kept]


def why_not_plain(layer: Any) -> str:
    """Why this layer may not compute a plain `x @ weight.T + bias`, or an empty string."""
    if parametrize.is_parametrized(layer):
        return "it has a parametrization"
    kind: Any = layer.original if isinstance(layer, Mixin) else type(layer)
    biased = layer.bias is not None
    plain = (conv1d_class(layer) or nn.Linear).forward, Linear.forward
    if has_own_forward(layer) or not (kind.forward in plain or only_casts(kind, biased)):
        return "it has a forward of its own; let that call a plain nn.Linear, which will convert"
    if kind.forward is nn.Linear.forward and (why := patched_class(nn.Linear)):
        return why
    if type(layer.weight).__name__ == "DTensor":
        return SHARDED
    if type(layer.weight) not in (nn.Parameter, torch.Tensor):
        return f"its weight is a {type(layer.weight).__name__}, not a plain tensor"
    dtype = getattr(layer, "original_weight", layer.weight).dtype  # it may be stored in FP8
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {layer.weight.dtype}"
    if any(hasattr(layer, name) for name in ("recipe", "engine", "casts")):
        return "" if isinstance(layer, Mixin) else "its attributes clash with the conversion's"
    return ""


@functools.cache
def only_casts(kind: type, biased: bool) -> bool:
    """Whether a subclass's forward at most casts its weight to the input's dtype, and multiplies.

    Its code must name nothing else, which rules out state. It must also get a small example right.
    """
    own = kind.__mro__[: kind.__mro__.index(nn.Linear)] if issubclass(kind, nn.Linear) else ()
    codes = [getattr(vars(k)["forward"], "__code__", None) for k in own if "forward" in vars(k)]
    simple = [c and len(inspect.getargs(c).args) == 2 and {*c.co_names} <= CASTING for c in codes]
    if not (simple and all(simple)):
        return False
    x, weight, bias = torch.arange(27.0, device="cpu").sub(9).view(3, 3, 3).float()
    probe: Any = object.__new__(kind)
    nn.Module.__init__(probe)
    probe.weight, probe.bias = weight, bias[0] if biased else None
    for rows in x.double(), x:
        with suppress(RuntimeError, TypeError), torch.autocast("cpu", enabled=False):
            out, expected = probe.forward(rows), F.linear(x, weight, probe.bias).to(rows)
            return isinstance(out, torch.Tensor) and out.dtype == rows.dtype and out.equal(expected)
    return False


def bypassed(model: nn.Module, name: str) -> bool:
    """Whether the parent's code names the layer only to reach its parameters."""
    path, _, attribute = name.rpartition(".")
    parent = model.get_submodule(path)
    if isinstance(parent, nn.MultiheadAttention):
        return True
    if isinstance(parent, Block):  # the course's own: its GPU engines take the weights
        return type(parent) not in (Block, EmulatedBlock)
    layer = rf"self\.{re.escape(attribute)}"
    if not re.search(rf"{layer}\.weight\b(?!\.dtype|\.device)", source_of(type(parent).forward)):
        return False
    methods = inspect.getmembers(type(parent), inspect.isfunction)
    code = "".join(source_of(method) for name, method in methods if "init" not in name)
    return not re.search(rf"{layer}\b(?!\.)", code)


def source_of(function: Callable[..., object]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # typed at a prompt, or built in
        return ""

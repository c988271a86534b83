"""Which of a model's linear layers to leave as they are, and why."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from helpers.conversion.linears import conv1d_class
from helpers.conversion.mixins import Mixin, has_own_forward
from helpers.engines.emulated import EmulatedBlock
from helpers.engines.plain import Block, Linear
from helpers.errors import SettingError
from helpers.numerics.recipes import Recipe

HEAD_NAMES = ("lm_head", "head", "classifier", "score", "qa_outputs")
STACKS = (nn.ModuleList, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or conv1d_class(module) is not None


def shape_of(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Linear):  # reading a parametrized weight can change its state
        return layer.out_features, layer.in_features
    return layer.nf, layer.nx


def why_not_aligned(layer: Any, recipe: Recipe) -> str:
    (outputs, inputs), multiple = shape_of(layer), 32 if recipe.scaling in ("mx", "nvfp4") else 16
    if inputs % multiple or outputs % multiple or not inputs * outputs:
        return f"its widths, {inputs} and {outputs}, are not both multiples of {multiple}"
    return ""


def reasons_to_leave(
    model: nn.Module, layers: dict[str, Any], keep: str | Iterable[str], keep_head: bool
) -> dict[str, str]:
    reasons: dict[str, list[str]] = {name: [] for name in layers}
    for name in matching(model, layers, keep):
        reasons[name].append("kept on request")
    for name in heads(model, layers) if keep_head else ():
        reasons[name].append("output head")
    for name in layers:
        if {"lora_A", "lora_B"} & set(name.split(".")):
            reasons[name].append("a LoRA adapter, which keeps its own precision")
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


def matching(model: nn.Module, layers: dict[str, Any], keep: str | Iterable[str]) -> list[str]:
    patterns = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    modules = dict(model.named_modules(remove_duplicate=False))
    kept: set[nn.Module] = set()
    for pattern in patterns:
        names = [n for n in modules if isinstance(pattern, str) and fnmatchcase(n, pattern)]
        inside = {m for name in names for m in modules[name].modules() if is_linear(m)}
        if not inside:
            raise SettingError(
                f"keep={pattern!r} matches no linear layer. "
                f"Use names from model.named_modules(), such as {next(iter(layers), '')!r}."
            )
        kept |= inside
    return [name for name, layer in layers.items() if layer in kept]


def heads(model: nn.Module, layers: dict[str, Any]) -> list[str]:
    """What transformers calls the head; else what is named like one; else the last layer."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    inside = list(declared.modules()) if isinstance(declared, nn.Module) else []
    if found := [name for name, layer in layers.items() if layer in inside]:
        return found
    loose = [name for name in layers if name and not in_a_block(model, name)]
    if found := [name for name in loose if name.rpartition(".")[2] in HEAD_NAMES]:
        return found
    return loose[-1:] if len(layers) > 1 and loose[-1:] == list(layers)[-1:] else []


def in_a_block(model: nn.Module, name: str) -> bool:
    """Whether the layer is part of one of several like modules, as a transformer's layers are."""
    parent = model
    for part in name.split("."):
        child = parent.get_submodule(part)
        twins = sum(type(other) is type(child) for other in parent.children())
        if isinstance(parent, STACKS) or (twins > 1 and not is_linear(child)):
            return True
        parent = child
    return False


def why_not_plain(layer: Any) -> str:
    """Why this layer may not compute a plain `x @ weight.T + bias`, or an empty string."""
    if parametrize.is_parametrized(layer):
        return "it has a parametrization"
    kind = layer.original if isinstance(layer, Mixin) else type(layer)
    plain = (conv1d_class(layer) or nn.Linear).forward, Linear.forward
    if has_own_forward(layer) or kind.forward not in plain:
        return "it has a forward of its own"
    if type(layer.weight) not in (nn.Parameter, torch.Tensor):
        return f"its weight is a {type(layer.weight).__name__}, not a plain tensor"
    dtype = getattr(layer, "weight_dtype", layer.weight.dtype)  # it may be stored in FP8
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {layer.weight.dtype}"
    if any(hasattr(layer, name) for name in ("recipe", "engine", "casts")):
        return "" if isinstance(layer, Mixin) else "its attributes clash with the conversion's"
    return ""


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


def source_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # typed at a prompt, or built in
        return ""

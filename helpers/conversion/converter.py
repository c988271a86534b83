"""`convert`: give any model's linear layers low-precision matmuls, and say what was left."""

import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from helpers.conversion.linears import Converted, conv1d_class, matrix, restore, switch
from helpers.engines.emulated import EmulatedBlock
from helpers.engines.plain import Block, Linear
from helpers.errors import SettingError
from helpers.hardware.choice import Choice, choose
from helpers.numerics.recipes import Recipe

HEAD_NAMES = ("lm_head", "head", "classifier", "score", "qa_outputs")
STACKS = (nn.ModuleList, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


@dataclass(frozen=True)
class Layer:
    name: str
    inputs: int
    outputs: int
    converted: bool
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """Every linear layer of a model: converted or left, and why."""

    choice: Choice
    recipe: Recipe
    layers: tuple[Layer, ...]

    @property
    def engine(self) -> str:
        return self.choice.engine

    @property
    def converted(self) -> list[str]:
        return [layer.name for layer in self.layers if layer.converted]

    @property
    def left(self) -> dict[str, str]:
        return {layer.name: layer.reason for layer in self.layers if not layer.converted}

    def __repr__(self) -> str:
        count = f"Converted {len(self.converted)} of {len(self.layers)} linear layers"
        lines = [textwrap.fill(str(self.choice), 100), f"{count}."]
        # Layers that differ only in a block's number share a line.
        groups: dict[tuple[bool, str, str], list[str]] = {}
        for layer in self.layers:
            pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", layer.name)
            groups.setdefault((not layer.converted, pattern, layer.reason), []).append(layer.name)
        for (left, pattern, reason), names in sorted(groups.items(), key=lambda item: item[0][0]):
            name = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "(the model)"
            lines.append(f"  {'left' if left else 'converted':<10}{name}: {reason}")
        return "\n".join(lines)


def convert(
    model: nn.Module,
    precision: str = "fp8",
    engine: str = "auto",
    *,
    recipe: str | Recipe | None = None,
    keep: str | Iterable[str] = (),
    keep_head: bool = True,
) -> tuple[Any, Report]:
    """Switch the model's linear layers to `precision`, in place. Returns the model and a report.

    Parameters, their names and hooks stay as they are, so optimizers and checkpoints carry over.
    Move the model to its device first: off an FP8 GPU, the layers are emulated.

    precision: "fp8", "nvfp4" or "mxfp4". "bf16" and "fp16" are emulated, as baselines.
        "fp32" undoes a conversion, as does "auto" on a device without FP8 kernels.
    recipe: for FP8, "current" by default. It keeps no state, so there is no cold start.
    keep: modules to leave alone, with everything in them: names, or patterns such as "*.fc2".
    keep_head: leave the layer that is taken to be the output head.
    """
    if not isinstance(model, nn.Module):
        raise SettingError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if isinstance(model, torch.jit.ScriptModule):
        raise SettingError("A TorchScript model is compiled already. Convert the original.")
    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    choice = choose(precision, engine, recipe, target="linear", device=device_of(model))
    settings = choice.recipe
    reasons = reasons_to_leave(model, layers, keep, keep_head)
    multiple = 32 if settings.scaling in ("mx", "nvfp4") else 16

    rows = []
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            why = "a bare weight that nn.MultiheadAttention multiplies itself"
            width = module.embed_dim
            rows.append(Layer(f"{name}.in_proj".lstrip("."), width, 3 * width, False, why))
        if name not in layers:
            continue
        outputs, inputs = shape_of(module)
        why = reasons.get(name, "")
        if not why and (inputs % multiple or outputs % multiple or not inputs * outputs):
            why = f"its widths, {inputs} and {outputs}, are not both multiples of {multiple}"
        if not why and choice.engine == "torch":
            why = f"{choice.precision} needs no conversion"
        if why:
            restore(module)
        else:
            switch(module, settings, choice.engine)
        how = (
            f"{settings.forward} forward, {settings.gradient} backward, scaling={settings.scaling}"
        )
        rows.append(Layer(name, inputs, outputs, not why, why or how))
    close_fast_paths(model)
    return model, Report(choice, settings, tuple(rows))


def device_of(model: nn.Module) -> torch.device:
    """A GPU, if any of the model is on one."""
    devices = [weight.device for weight in model.parameters()] or [torch.device("cpu")]
    return next((device for device in devices if device.type == "cuda"), devices[0])


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or conv1d_class(module) is not None


def shape_of(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Linear):  # reading a parametrized weight can change its state
        return layer.out_features, layer.in_features
    return layer.nf, layer.nx


def reasons_to_leave(
    model: nn.Module, layers: dict[str, Any], keep: str | Iterable[str], keep_head: bool
) -> dict[str, str]:
    reasons: dict[str, list[str]] = {name: [] for name in layers}
    for name in matching(model, layers, keep):
        reasons[name].append("kept on request")
    for name in heads(model, layers) if keep_head else ():
        reasons[name].append("output head")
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
    if found := [name for name, layer in layers.items() if layer is declared]:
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
    kind = layer.original if isinstance(layer, Converted) else type(layer)
    plain = (conv1d_class(layer) or nn.Linear).forward, Linear.forward
    if "forward" in vars(layer) or kind.forward not in plain:
        return "it has a forward of its own"
    if type(layer.weight) not in (nn.Parameter, torch.Tensor):
        return f"its weight is a {type(layer.weight).__name__}, not a plain tensor"
    if matrix(layer).dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {layer.weight.dtype}"
    if any(hasattr(layer, name) for name in ("recipe", "engine", "casts")):
        return "" if isinstance(layer, Converted) else "its attributes clash with the conversion's"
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


def close_fast_paths(model: nn.Module) -> None:
    """In inference, torch's encoder runs one fused kernel that would skip the converted layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            if not any(isinstance(inner, Converted) for inner in module.modules()):
                continue
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0  # only the fast path reads this

"""The model families from transformers that have fused layers, and what their layers are made of.

Fusion, the fused layer, serving plans and export all read it here. Shapes and forecasts count the
linear layers that they find, so they need no entry of their own.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Family:
    """Each part is named by its path inside a decoder layer. The defaults are Llama's."""

    prefix: str  # of its classes' names in transformers
    window: str | None = None  # where the attention module keeps its sliding window
    attention: str = "self_attn"
    mlp: str = "mlp"
    activation: str = "mlp.act_fn"
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    head_norms: tuple[str, ...] = ()  # RMSNorms over each head of Q and of K
    # The linear layers, grouped by the input that they share. Biases are found on the layer.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: tuple[str, ...] = ("self_attn.o_proj",)
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: tuple[str, ...] = ("mlp.down_proj",)

    @functools.cached_property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        return self.qkv, self.output, self.gate_up, self.down

    @property
    def linears(self) -> tuple[str, ...]:
        return sum(self.groups, ())

    @functools.cached_property
    def parts(self) -> list[tuple[str, str, str, str]]:
        """Each part's path, its parent's path, its own name and its role. Parents come first."""
        roles = {self.attention: "Attention", self.mlp: "MLP", self.activation: "activation"}
        roles |= dict.fromkeys(self.norms + self.head_norms, "RMSNorm")
        roles |= dict.fromkeys(self.linears, "nn.Linear")
        return [(path, *path.rpartition(".")[::2], role) for path, role in roles.items()]


# By transformers' model type.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", window="config.sliding_window"),
    "qwen2": Family("Qwen2", window="sliding_window"),
    "qwen3": Family(
        "Qwen3", window="sliding_window", head_norms=("self_attn.q_norm", "self_attn.k_norm")
    ),
}


def child(module: object, name: str) -> Any:
    """`getattr`, without its slow search for a submodule: every call of every layer comes here."""
    own = module.__dict__
    if name in own.get("_modules", ()) and not (name in own or hasattr(type(module), name)):
        return own["_modules"][name]
    return getattr(module, name)


def part(module: nn.Module, path: str) -> Any:
    for name in path.split("."):
        module = child(module, name)
    return module


@functools.cache
def family_of_class(kind: type, role: str) -> Family | None:
    """The family, if this is transformers' own class for a role such as "MLP"."""
    package, _, model_type = kind.__module__.rpartition(".modeling_")
    found = FAMILIES.get(model_type) if package.startswith("transformers.") else None
    return found if found and kind.__name__ == found.prefix + role else None


@functools.cache
def family_of_bases(kinds: tuple[type, ...], role: str) -> Family | None:
    return next(filter(None, (family_of_class(kind, role) for kind in kinds)), None)


def inherited(module: nn.Module, role: str) -> Family | None:
    """The family, if the module's class is derived from transformers' own for the role."""
    return family_of_bases(type(module).__mro__, role)


def family_of(layer: nn.Module) -> Family:
    """Of a module that is known to be a decoder layer."""
    family = inherited(layer, "DecoderLayer")
    assert family is not None
    return family


def projections(layer: nn.Module) -> list[list[nn.Module]]:
    """A decoder layer's linear layers, grouped by the input that they share."""
    parts = {"": layer}
    for path, parent, name, role in (family := family_of(layer)).parts:
        if role not in ("RMSNorm", "activation"):
            parts[path] = child(parts[parent], name)
    return [[parts[path] for path in group] for group in family.groups]


def head_layers(model: nn.Module) -> list[nn.Module]:
    """The linear layers that can be a model's head: peft keeps a copy of one that it trains."""
    head = part(model, "lm_head")
    if type(head).__name__ == "ModulesToSaveWrapper":
        return [head.original_module, *head.modules_to_save.values()]
    return [head]

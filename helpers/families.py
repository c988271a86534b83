"""The model families from transformers that have fused layers, and what their layers are made of.

Fusion, the fused layer, serving plans and export all read it here. Shapes and forecasts count the
linear layers that they find, so they need no entry of their own.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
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

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        return self.qkv, self.output, self.gate_up, self.down

    @property
    def linears(self) -> tuple[str, ...]:
        return sum(self.groups, ())


# By transformers' model type.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", window="config.sliding_window"),
    "qwen2": Family("Qwen2", window="sliding_window"),
    "qwen3": Family(
        "Qwen3", window="sliding_window", head_norms=("self_attn.q_norm", "self_attn.k_norm")
    ),
}
getter: Callable[[str], Callable[[object], Any]] = functools.cache(attrgetter)


def part(module: nn.Module, path: str) -> Any:
    """Quicker than `get_submodule`, which matters in every call of every layer."""
    return getter(path)(module)


@functools.cache
def family_of_class(kind: type, role: str) -> Family | None:
    """The family, if this is transformers' own class for a role such as "MLP"."""
    package, _, model_type = kind.__module__.rpartition(".modeling_")
    found = FAMILIES.get(model_type) if package.startswith("transformers.") else None
    return found if found and kind.__name__ == found.prefix + role else None


def inherited(module: nn.Module, role: str) -> Family | None:
    """The same, if the module's class is derived from such a class."""
    return next(filter(None, (family_of_class(k, role) for k in type(module).__mro__)), None)


def family_of(layer: nn.Module) -> Family:
    """Of a module that is known to be a decoder layer."""
    family = inherited(layer, "DecoderLayer")
    assert family is not None
    return family


def projections(layer: nn.Module) -> list[list[nn.Module]]:
    """A decoder layer's linear layers, grouped by the input that they share."""
    return [[part(layer, path) for path in group] for group in family_of(layer).groups]


def head_layers(model: nn.Module) -> list[nn.Module]:
    """The linear layers that can be a model's head: peft keeps a copy of one that it trains."""
    head = part(model, "lm_head")
    if type(head).__name__ == "ModulesToSaveWrapper":
        return [head.original_module, *head.modules_to_save.values()]
    return [head]

"""The models from transformers that have fused layers, and what such a layer is made of."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class Architecture(NamedTuple):
    prefix: str  # of its classes' names in transformers
    window: Callable[[Any], int | None] | None = None  # an attention module's sliding window
    head_norms: bool = False  # whether it has an RMSNorm over each head of Q and of K


# By transformers' model type. Biases are found on the layer itself.
ARCHITECTURES = {
    "llama": Architecture("Llama"),
    "mistral": Architecture("Mistral", lambda attention: attention.config.sliding_window),
    "qwen2": Architecture("Qwen2", lambda attention: attention.sliding_window),
    "qwen3": Architecture("Qwen3", lambda attention: attention.sliding_window, head_norms=True),
}


@functools.cache
def architecture_of(kind: type, role: str) -> Architecture | None:
    """The architecture, if this is transformers' own class for a role such as "MLP"."""
    package, _, model_type = kind.__module__.rpartition(".modeling_")
    found = ARCHITECTURES.get(model_type) if package.startswith("transformers.") else None
    return found if found and kind.__name__ == found.prefix + role else None


def inherited(module: nn.Module, role: str) -> Architecture | None:
    return next(filter(None, (architecture_of(k, role) for k in type(module).__mro__)), None)


def projections(layer: Any) -> list[list[nn.Module]]:
    """A decoder layer's linear layers, grouped by the input that they share."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def head_layers(model: Any) -> list[nn.Module]:
    """The linear layers that can be a model's head: peft keeps a copy of one that it trains."""
    head = model.lm_head
    if type(head).__name__ == "ModulesToSaveWrapper":
        return [head.original_module, *head.modules_to_save.values()]
    return [head]

"""Emulated serving precisions, for a `Pretrained` or for a bare model that `linears` knows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from helpers.conversion.linears import matrix
from helpers.conversion.selection import named_by
from helpers.errors import SettingError, one_of
from helpers.families import FAMILIES
from helpers.numerics.formats import FORMATS
from helpers.numerics.scaling import FP32, amax, quantize_dequantize, scale_for
from helpers.numerics.schemes import fake_quantize
from helpers.serving.pretrained import Pretrained, linears

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Bits of a value, bits of a scale, and the values that share one (None: a whole row).
# A tensor's one FP32 scale is too small to count.
STORAGE: dict[str, tuple[int, int, int | None]] = {
    "bf16": (16, 0, None),
    "fp8-tensor": (8, 0, None),
    "fp8-row": (8, 32, None),
    "int8-tensor": (8, 0, None),
    "int8-row": (8, 32, None),
    "nvfp4": (4, 8, 16),
    "mxfp4": (4, 8, 32),
}


def quantize(x: Tensor, scheme: str) -> Tensor:
    """The FP32 values that `x` stands for once stored. Rows and blocks lie along the last axis."""
    if one_of("scheme", scheme, STORAGE) == "bf16":
        return x.bfloat16().float()
    if not scheme.startswith(("fp8", "int8")):
        return fake_quantize(x, scheme)
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True) if scheme.endswith("row") else amax(x)
    if scheme.startswith("fp8"):
        return quantize_dequantize(x, scale_for(largest, FORMATS["e4m3"]), FORMATS["e4m3"])
    scale = (127 / largest).clamp(max=FP32.max)  # a row of zeros stays zeros
    return (x * scale).round_().div_(scale)


def row_bytes(length: int, scheme: str) -> float:
    """What a row of `length` values takes, with its scales."""
    bits, scale_bits, block = STORAGE[one_of("scheme", scheme, STORAGE)]
    return (length * bits + scale_bits * math.ceil(length / (block or length))) / 8


@dataclass(frozen=True)
class Plan:
    """A scheme for each of the three decisions.

    A row is one output's weights, one token's activations, or one head's key or value for a token.
    `keep` names the linear layers whose weights and inputs stay in BF16, as "blocks.2.fc2" or
    "*.down_proj". Embeddings, norms, the output head and attention's arithmetic are left alone.
    """

    weights: str = "bf16"
    activations: str = "bf16"
    kv: str = "bf16"
    keep: Collection[str] = ()

    def __post_init__(self) -> None:
        for scheme in self.weights, self.activations, self.kv:
            one_of("scheme", scheme, STORAGE)
        if isinstance(self.keep, str):
            raise SettingError(f"keep is one string. Give a list of them: [{self.keep!r}].")
        object.__setattr__(self, "keep", tuple(self.keep))

    def schemes(self, names: Collection[str]) -> dict[str, tuple[str, str]]:
        """The scheme of each layer's weights, and of its input."""
        chosen = dict.fromkeys(names, (self.weights, self.activations))
        for pattern in self.keep:
            if not (kept := named_by(pattern, names)):
                raise SettingError(
                    f"No layer matches {pattern!r}. Use names such as {next(iter(names))!r}."
                )
            chosen |= dict.fromkeys(kept, ("bf16", "bf16"))
        return chosen


@contextmanager
def applied(lm: Pretrained | nn.Module, plan: Plan) -> Iterator[None]:
    """Inside, the model follows the plan. Afterwards it is exactly as it was."""
    model, layers = model_of(lm), linears(model_of(lm))
    with ExitStack() as undo:
        for name, (weights, activations) in plan.schemes(layers).items():
            layer = layers[name]
            weight = layer.get_parameter("weight")
            rounded = quantize(matrix(layer).data, weights).to(weight.dtype)
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = rounded if isinstance(layer, nn.Linear) else rounded.T
            undo.enter_context(layer.register_forward_pre_hook(partial(round_input, activations)))
            if name.endswith("qkv"):
                hook = partial(round_keys_and_values, plan.kv, model.config.n_head)
                undo.enter_context(layer.register_forward_hook(hook))
        for attention in attentions(model):
            swap = partial(round_into_cache, plan.kv)
            undo.enter_context(attention.register_forward_pre_hook(swap, with_kwargs=True))
        yield


def attentions(model: PreTrainedModel) -> list[Any]:
    """A Llama's attention modules. GPT-2 is of no family, and gives none."""
    family = FAMILIES.get(model.config.model_type)
    return [m for name, m in model.named_modules() if family and name.endswith(family.attention)]


def model_of(lm: Pretrained | nn.Module) -> PreTrainedModel:
    return lm.model if isinstance(lm, Pretrained) else lm


def round_input(scheme: str, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return quantize(inputs[0], scheme).to(inputs[0].dtype)


def round_keys_and_values(scheme: str, heads: int, _: nn.Module, __: object, qkv: Tensor) -> Tensor:
    """GPT-2 caches its keys and values just as this layer makes them, so they are rounded here."""
    query, *cached = qkv.unflatten(-1, (3, heads, -1)).unbind(-3)
    rounded = [quantize(part, scheme).to(qkv.dtype) for part in cached]
    return torch.stack([query, *rounded], -3).flatten(-3)


def round_into_cache(scheme: str, _: nn.Module, args: Any, options: dict[str, Any]) -> Any:
    """A Llama rotates its keys before it caches them, so they are rounded at the cache's door."""
    name = "cache" if "cache" in options else "past_key_values"  # it depends on the release
    cache = options[name]

    def update(
        keys: Tensor, values: Tensor, *more: object, **named: object
    ) -> tuple[Tensor, Tensor]:
        keys, values = (quantize(x, scheme).to(x.dtype) for x in (keys, values))
        return (keys, values) if cache is None else cache.update(keys, values, *more, **named)

    return args, options | {name: SimpleNamespace(update=update)}


@torch.no_grad()
def logits(lm: Pretrained | nn.Module, plan: Plan, tokens: Tensor) -> Tensor:
    """[sequences, length, vocabulary], in one pass."""
    with applied(lm, plan):
        return model_of(lm)(tokens.to(model_of(lm).device), use_cache=False).logits


def weight_bytes(lm: Pretrained | nn.Module, plan: Plan) -> float:
    """The whole model, with two bytes for each weight that is outside the blocks' linear layers."""
    layers = linears(model_of(lm))
    total = 2.0 * sum(weight.numel() for weight in model_of(lm).parameters())
    for name, (scheme, _) in plan.schemes(layers).items():
        outputs, inputs = matrix(layers[name]).shape
        total += outputs * (row_bytes(inputs, scheme) - 2 * inputs)
    return total


def kv_bytes(lm: Pretrained | nn.Module, plan: Plan) -> float:
    """What each token adds to the cache: a key and a value for every KV head of every block."""
    linears(model := model_of(lm))  # refuses a model that plans do not know
    config, found = model.config, attentions(model)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = found[0].head_dim if found else config.hidden_size // heads
    return 2 * config.num_hidden_layers * heads * row_bytes(head_size, plan.kv)

"""One call of a fused layer: its two halves, with attention between them."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from helpers.families import part
from helpers.llama import decoding_graphs, emulated_ops, training_graphs
from helpers.llama.attention import attend, attend_packed, has_flash, is_regular
from helpers.llama.layer import Parts
from helpers.llama.ops import Ops

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention


def around(
    attention: Callable[..., Tensor],
    halves: Sequence[decoding_graphs.Half],
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    scales: Tensor | None = None,
) -> Tensor:
    x, q, k, v = halves[0](x, cos, sin)
    attended = attention(q if scales is None else q * scales, k, v)
    return halves[1](x, attended.to(x.dtype).contiguous())[0]


def fused_layer(
    layer: nn.Module,
    ops: Ops,
    x: Tensor,
    rotary: tuple[Tensor, Tensor],
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """What transformers' `layer` computes for x [batch, time, width], from its own parameters."""
    parts, inputs = Parts(layer, ops, x.shape), [x.contiguous(), *rotary]
    family, module = parts.family, part(layer, parts.family.attention)
    if family.window:
        options["sliding_window"] = part(module, family.window)
    if family.rotates and not part(module, family.rotates):
        inputs[1:] = rotary[0][..., :0], rotary[1][..., :0]
    if family.scales_queries:
        inputs.append(query_scales(module, options).to(x.dtype).reshape(-1, x.shape[1], 1, 1))

    if not (packed := options.get("packed")):
        halves: Sequence[decoding_graphs.Half] = parts.before, parts.after
        if ops is not emulated_ops and decoding_graphs.is_decoding(x):
            halves = decoding_graphs.replayed(layer, parts, inputs)
        return around(partial(attend, module, mask=mask, options=options), halves, *inputs)

    settings = module.scaling, options.get("sliding_window")

    def run(parts: Parts, starts: Tensor, *inputs: Tensor) -> Tensor:
        def attention(*qkv: Tensor) -> Tensor:
            q, k, v = (each.squeeze(0) for each in qkv)
            return attend_packed(q, k, v, packed._replace(starts=starts), *settings)

        return around(attention, (parts.before, parts.after), *inputs)

    if (
        packed.bucketed
        and torch.is_grad_enabled()
        and has_flash(x.device, x.dtype, module.head_dim)
    ):
        key = *settings, packed.longest, is_regular(packed.lengths) and len(packed.lengths)
        return training_graphs.replayed(layer, parts, run, key, [packed.starts, *inputs])
    return run(parts, packed.starts, *inputs)


def query_scales(module: "LlamaAttention", options: dict[str, Any]) -> Tensor:
    """Ministral 3 enlarges the queries at late positions, with a function of transformers' own."""
    source, rope = vars(sys.modules[type(module).__module__]), module.config.rope_parameters
    settings = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if "get_llama_4_attn_scale" in source:
        return source["get_llama_4_attn_scale"](options["position_ids"], *settings)
    return source["_get_llama_4_attn_scale"](options["cache_position"], *settings)  # in 5.0

"""Leave a batch's padding out: put its sequences end to end, in one row.

The model then computes nothing for the padding. That is right only if no one can see the
difference, so a batch is packed only for the chunked loss, which returns nothing but the loss.
"""

from __future__ import annotations

import sys
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.conversion import user_code
from helpers.conversion.mixins import is_sharded
from helpers.families import family_of, head_layers, inherited, part
from helpers.llama.attention import Packed, backend_is_open
from helpers.llama.training_graphs import bucket, has_graphs, is_short

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

ABOUT_THE_LOSS = {"shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep"}
# Only flash_attention_2 reads these. Otherwise transformers finds the sequences by their positions.
UNREAD = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
KNOWN = {"input_ids", "attention_mask", "position_ids", "return_dict", *ABOUT_THE_LOSS, *UNREAD}
OUTPUTS = "use_cache", "output_hidden_states", "output_attentions"
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
LIBRARIES = "transformers.", "torch.", "peft."


def is_watched(module: nn.Module) -> bool:
    """Whether code of the user's would see this module's input or output."""
    hooks = [hook for kind in HOOKS for hook in vars(module)[kind].values()]
    if {getattr(hook, "__name__", "") for hook in hooks} == {"make_inputs_require_grads"}:
        return False  # transformers' own, for checkpointing
    if is_sharded(module):  # FSDP's hooks take any shape
        return not all(user_code.written_in(hook).startswith(LIBRARIES) for hook in hooks)
    return bool(user_code.in_object("it", module))


def attends_plainly(layer: nn.Module, config: PretrainedConfig) -> bool:
    """Causally, without dropout, and with the window that its mask would have from the config."""
    attention = part(layer, (family := family_of(layer)).attention)
    if family.window == "sliding_window":
        slides = config.layer_types[attention.layer_idx] == "sliding_attention"
        if attention.sliding_window != (config.sliding_window if slides else None):
            return False
    return attention.is_causal and not attention.attention_dropout


def has_default_attention(model: PreTrainedModel) -> bool:
    from transformers.integrations import sdpa_attention

    config, source = model.config, sys.modules[model.base_model.layers[0].original.__module__]
    function = source.ALL_ATTENTION_FUNCTIONS["sdpa"]
    return (
        config._attn_implementation == "sdpa"
        and user_code.is_original(function, sdpa_attention.__name__, "sdpa_attention_forward")
        and F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        and backend_is_open()
        and getattr(config, "is_causal", True)
        and all(attends_plainly(layer, config) for layer in model.base_model.layers)
    )


def may_pack(model: PreTrainedModel, inputs: dict[str, Any], fused: type[nn.Module]) -> bool:
    given = {name for name, value in inputs.items() if value is not None}
    given -= {name for name in OUTPUTS if not inputs.get(name)}
    if not inherited(model, "ForCausalLM") or not {"input_ids"} <= given <= KNOWN:
        return False
    if any(inputs.get(name) is None and getattr(model.config, name, False) for name in OUTPUTS):
        return False
    body = model.base_model
    around = [body, *(module for module in body.children() if module is not body.layers)]
    return (
        all(isinstance(layer, fused) and not layer.paused for layer in body.layers)
        and not any(map(is_watched, [*around, *body.layers, *head_layers(model)]))
        and all(user_code.written_in(type(m).forward).startswith(LIBRARIES) for m in around)
        and has_default_attention(model)
    )


def packed(
    model: PreTrainedModel, inputs: dict[str, Any], targets: Tensor
) -> tuple[dict[str, Any], Tensor]:
    """The inputs and the targets in one row, or as they were if that would change the loss."""
    ids = inputs["input_ids"]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if ids.dim() != 2 or targets.shape != ids.shape:
        return inputs, targets
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        return inputs, targets
    positions = torch.arange(ids.shape[1]) if positions is None else positions.cpu()
    positions = positions.expand_as(ids)
    if mask is None:  # a sequence starts wherever the positions jump
        real = torch.ones(ids.shape, dtype=torch.bool)
        first = F.pad(positions.diff() != 1, (1, 0), value=True)
    else:
        real = mask.cpu() != 0
        first = real & ~F.pad(real[:, :-1], (1, 0))
        has_holes = first.sum(1).max() > 1
        if has_holes or not real.any() or (targets.cpu()[~real] != -100).any():
            return inputs, targets
    rope = str(model.base_model.rotary_emb.rope_type)
    if ("longrope" in rope or "dynamic" in rope) and positions[real].max() < positions.max():
        return inputs, targets  # these choose their frequencies by the last position
    edges = [*first[real].nonzero().flatten().tolist(), int(real.sum())]
    lengths, places = (
        [end - start for start, end in pairwise(edges)],
        real.flatten().nonzero()[:, 0],
    )
    layer = model.base_model.layers[0]
    weights = sum(weight.numel() for weight in layer.parameters())
    bucketed = has_graphs(layer.engine, ids) and is_short(edges[-1], weights)
    filler, sizes, longest = bucket(lengths) if bucketed else (0, lengths, max(lengths))

    def sent(values: Tensor) -> Tensor:
        return values.to(ids.device, non_blocking=ids.is_cuda)

    # The filler repeats the first token, so it changes no scale. It has no loss, and no gradient.
    places = torch.cat([places[:1].expand(filler), places])[None]
    starts = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32)
    taken, positions = sent(torch.stack([places, positions.take(places)]))
    row = {
        "input_ids": ids.take(taken),
        "position_ids": positions,
        "attention_mask": ids.new_empty((1, 1, 0, 0)),  # given four axes, it builds no mask
        "cache_position": taken[0] % ids.shape[1],  # Ministral 3 reads it in transformers 5.0
        "logits_to_keep": edges[-1] if filler else 0,
        "packed": Packed([size for size in sizes if size], sent(starts), longest, bucketed),
    }
    return inputs | row, targets.take(taken[:, filler:].to(targets.device))

"""A fused layer's attention. It is transformers' own, but for two places where that is slow.

Sequences that lie end to end need no mask, only their lengths. And torch's first choice of kernel,
cuDNN's, makes a plan for each new length, which takes far longer than the layer itself.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as backends

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention

PLANNED = 128  # cuDNN keeps the lengths that are multiples of this: they are few, and it is fastest


class Packed(NamedTuple):
    """Sequences that lie end to end in one row."""

    lengths: list[int]
    starts: Tensor  # where each one starts, and where the last ends; some may be empty
    longest: int  # or more
    bucketed: bool = False  # whether other batches will have the same sizes, as CUDA graphs need


def is_regular(lengths: list[int]) -> bool:
    """Whether cuDNN's plan would pay: the batch is large, and all of one likely length."""
    return len(set(lengths)) == 1 and lengths[0] % PLANNED == 0 and sum(lengths) >= 2048


def backend_is_open() -> bool:
    """Whether the user has left the choice among its kernels to torch."""
    return backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled()


def flash_varlen(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int | None
) -> Tensor:
    """Causal attention over sequences that lie end to end, as [tokens, heads, size].

    torch's public `varlen_attn` calls the same kernel, but costs far more of Python's time.
    """
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward.default(
        q, k, v, starts, starts, longest, longest, 0.0, True, False, scale=scale, **limits
    )[0]


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, packed: Packed, scale: float, window: int | None
) -> Tensor:
    """Where flash attention has no kernel, the sequences take turns."""
    lengths, window = packed.lengths, window if window and window < packed.longest else None
    if is_regular(lengths) and not window:
        q, k, v = (x.unflatten(0, (len(lengths), -1)).transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)
    if has_flash(q.device, q.dtype, q.shape[-1]):
        return flash_varlen(q, k, v, packed.starts, packed.longest, scale, window)
    outputs = []
    sequences = (x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v))
    for query, key, value in zip(*sequences, strict=True):
        mask, length = None, query.shape[2]
        if window and window < length:
            mask = q.new_ones((length, length), dtype=torch.bool).tril().triu(1 - window)
        out = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


@functools.cache
def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    fits = dtype.itemsize == 2 and head_size % 8 == 0 and (head_size <= 192 or head_size == 256)
    if not fits or device.type != "cuda" or torch.version.hip:
        return False
    capable = torch.cuda.get_device_capability(device) >= (8, 0)
    return capable and backends.is_flash_attention_available()


def attend(
    module: "LlamaAttention",
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Q, K and V are [batch, time, heads, size]. The KV cache is transformers' own."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    for name in "cache", "past_key_values":  # its name depends on the release
        if (cache := options.pop(name, None)) is not None:
            k, v = cache.update(k, v, module.layer_idx, options)
    source, variant = sys.modules[type(module).__module__], module.config._attn_implementation
    eager = variant in (None, "eager")
    function = source.eager_attention_forward if eager else source.ALL_ATTENTION_FUNCTIONS[variant]
    options["dropout"] = module.attention_dropout if module.training else 0.0
    odd = variant == "sdpa" and (q.shape[2] % PLANNED or k.shape[2] % PLANNED)
    if avoid_cudnn := odd and backends.cudnn_sdp_enabled() and backend_is_open():
        backends.enable_cudnn_sdp(False)
    try:
        return function(module, q, k, v, mask, scaling=module.scaling, **options)[0]
    finally:
        if avoid_cudnn:
            backends.enable_cudnn_sdp(True)

"""Quantizers as compiled kernels, for recipes with `compiled=True`.

Step by step, a quantizer reads and writes its tensor a dozen times. Compiled, it does so twice.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def in_fp32(quantize: Callable[..., Tensor], blocks: Tensor, *settings: object) -> Tensor:
    return quantize(blocks.float(), *settings).to(blocks.dtype)


@cache
def compiled_in_fp32() -> Callable[..., Tensor]:
    return torch.compile(in_fp32, fullgraph=True, dynamic=False)


def run_compiled(quantize: Callable[..., Tensor], blocks: Tensor, *settings: object) -> Tensor:
    """`quantize(blocks, *settings)`, computed in FP32 and stored in the dtype of `blocks`."""
    if blocks.is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False):
        return in_fp32(quantize, blocks, *settings)  # Inductor refuses BF16 on such a GPU
    # Every new shape costs seconds of compiling. Blocks within a row can go in one long list,
    # whatever the matrix's width, and one kernel serves any length of the first dimension.
    _, rows, _, columns = blocks.shape
    listed = (blocks.reshape(-1, 1, 1, columns) if rows == 1 else blocks).contiguous().detach()
    torch._dynamo.maybe_mark_dynamic(listed, 0)
    with torch._dynamo.config.patch(recompile_limit=128):  # all recipes share one function
        return compiled_in_fp32()(quantize, listed, *settings).reshape(blocks.shape)

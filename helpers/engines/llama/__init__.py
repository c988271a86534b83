"""A fused FP8 decoder layer for transformers' Llama and its relatives. Start at `layer`.

`layer`, `projection`, `lora` and `loss` say what is computed, in a dozen operations. `gpu_ops`
runs those as Triton kernels. `emulated_ops`, its twin, rounds the same tensors in plain PyTorch.
"""

import warnings
from typing import Any

from torch import Tensor

from helpers.engines.llama import emulated_ops


def ops_for(engine: str, x: Tensor) -> Any:
    """The module of operations that an engine uses for this tensor."""
    if engine == "emulated":
        return emulated_ops
    if not x.is_cuda:
        warnings.warn(
            "Fused layers have left the GPU, and are emulated until they return. "
            "Convert the model again to silence this.",
            stacklevel=1,
        )
        return emulated_ops
    from helpers.engines.llama import gpu_ops  # Triton may be absent

    return gpu_ops

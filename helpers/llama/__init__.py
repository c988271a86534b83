"""A fused FP8 decoder layer for transformers' Llama and its relatives. Start at `layer`.

`layer`, `projection`, `lora` and `loss` say what is computed, in the operations that `ops` lists.
`gpu_ops` runs those as Triton kernels. `emulated_ops`, its twin, rounds the same tensors in plain
PyTorch. `call` runs a layer, and replays it from CUDA graphs where Python would be too slow.
"""

import warnings

from torch import Tensor

from helpers.llama import emulated_ops
from helpers.llama.ops import Ops


def on_tensor_cores(engine: str, x: Tensor) -> bool:
    """Whether a layer runs its engine's kernels on this input. Otherwise it is emulated."""
    if engine != "emulated" and not x.is_cuda:
        warnings.warn(
            "Layers that have left the GPU, or not yet reached it, are emulated. Move the model "
            "there, or convert it with engine='emulated' to silence this.",
            stacklevel=1,
        )
    return engine != "emulated" and x.is_cuda


def ops_for(engine: str, x: Tensor) -> Ops:
    """The module of operations that an engine uses for this tensor."""
    if not on_tensor_cores(engine, x):
        return emulated_ops
    from helpers.llama import gpu_ops  # Triton may be absent

    return gpu_ops

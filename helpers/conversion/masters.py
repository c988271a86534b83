"""FP32 master weights for a model that was loaded in 16 bits.

A BF16 weight of 0.1 has neighbours 0.0005 away, so an update of 0.00002 is rounded away at once.
"""

import warnings
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from helpers.errors import OutOfMemoryError, SettingError, explain_out_of_memory
from helpers.hardware.machine import default_device, memory_gib

SIXTEEN_BITS = torch.bfloat16, torch.float16
WAYS_OUT = (
    "Train LoRA adapters (call peft.get_peft_model first), freeze more of the model, or pass "
    "masters=False and train with helpers.lean_optimizer."
)


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in SIXTEEN_BITS and type(tensor) in (nn.Parameter, Tensor)


def without_masters(model: nn.Module) -> list[Tensor]:
    """The 16-bit weights that train, and the vectors beside them, such as a BatchNorm's means."""
    found: dict[Tensor, None] = {}
    for module in model.modules():
        own = list(filter(is_narrow, [*module.parameters(False), *module.buffers(False)]))
        if any(tensor.requires_grad for tensor in own):
            found |= dict.fromkeys(t for t in own if t.requires_grad or t.dim() <= 1)
    return list(found)


def give_masters(model: nn.Module) -> tuple[torch.dtype | None, int]:
    """Widen them all in place, or none of them. Returns their old dtype, and the bytes added."""
    tensors = without_masters(model)
    if tensors and any(isinstance(m, DistributedDataParallel) for m in model.modules()):
        raise SettingError(
            "DDP has sized its buffers for 16-bit gradients, so the weights cannot get FP32 "
            "masters now. Convert the model before DDP wraps it, or pass masters=False."
        )
    added = 2 * sum(tensor.numel() for tensor in tensors)
    doing = f"giving the weights FP32 masters, which add {added / 2**30:,.1f} GiB"
    check_room(model, set(tensors), doing)
    dtypes = [tensor.dtype for tensor in tensors]
    try:
        with explain_out_of_memory(doing, f"The model is as it was. {WAYS_OUT}"):
            for tensor in tensors:
                set_dtype(tensor, torch.float32)
    except BaseException:
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            set_dtype(tensor, dtype)  # they are still 16-bit values, so this loses nothing
        raise
    return next(iter(dtypes), None), added


@torch.inference_mode(False)
def set_dtype(tensor: Tensor, dtype: torch.dtype) -> None:
    """It stays the same object, so ties hold, and an optimizer that has it trains it."""
    grad = None if tensor.grad is None else tensor.grad.to(dtype)
    tensor.data = tensor.data.to(dtype)
    tensor.grad = grad


def check_room(model: nn.Module, tensors: set[Tensor], doing: str) -> None:
    """Refuse at once what cannot fit. A CPU would fill its memory until the process is killed."""
    held, masters = Counter[torch.device](), Counter[torch.device]()
    for weight in filter(lambda w: not (w.is_meta or nn.parameter.is_lazy(w)), model.parameters()):
        (masters if weight in tensors else held)[weight.device] += weight.nbytes
    for device, narrow in masters.items():
        room = (memory_gib(device) or torch.inf) * 2**30 - held[device]
        if 2 * narrow > room:
            raise OutOfMemoryError(f"{device} has no room for {doing}. {WAYS_OUT}")
        # Trainer will move a model from the CPU to the GPU.
        trains_on = torch.device(default_device()) if device.type == "cpu" else device
        room = (memory_gib(trains_on) or torch.inf) * 2**30 - held[device]
        if trains_on.type == "cuda" and 8 * narrow > room:
            warnings.warn(
                f"With their gradients and AdamW's moments, the FP32 masters take "
                f"{8 * narrow / 2**30:,.0f} GiB, which is more than this GPU has. Unless you shard "
                f"them over several, load the model again. {WAYS_OUT}",
                stacklevel=4,
            )

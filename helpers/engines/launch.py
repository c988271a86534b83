"""Launch a Triton kernel with less of Python's time.

On every call, Triton works out which compiled variant of a kernel fits the arguments. That takes
longer than many of the kernels run, and with small batches the GPU waits for it.
"""

from typing import Any

from torch import Tensor

VARIANTS: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, programs: int, *args: Any, num_warps: int = 4) -> None:
    """`kernel[(programs,)](*args)`. Give every argument, the constants too."""
    key, values = [kernel.fn, num_warps], []
    for value in args:
        if isinstance(value, Tensor):
            values.append(address := value.data_ptr())
            key += value.dtype, value.get_device(), address % 16  # all that a variant depends on
        else:
            values.append(value)
            key.append(value)
    if variant := VARIANTS.get(tuple(key)):
        variant[programs, 1, 1](*values)
        return
    if len(VARIANTS) > 4096:  # every new length of batch adds some
        VARIANTS.clear()
    VARIANTS[tuple(key)] = kernel[(programs,)](*args, num_warps=num_warps)

"""Launch a Triton kernel with less of Python's time.

On every call, Triton works out which compiled variant of a kernel fits the arguments. That takes
longer than many of the kernels run, and with small batches the GPU waits for it.
"""

import functools
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.compiler import CompiledKernel

# From 3.10, Triton makes one instruction of a multiplication and an addition only if it is asked.
FUSED_MULTIPLY_ADD = {"enable_fp_fusion": True}


@functools.cache
def tensor_places(*kinds: type) -> list[int]:
    return [place for place, kind in enumerate(kinds) if issubclass(kind, Tensor)]


class Launcher:
    """A kernel, and the compiled variant that each kind of arguments has needed so far."""

    def __init__(self, kernel: "JITFunction", **options: int) -> None:
        self.kernel, self.options = kernel, FUSED_MULTIPLY_ADD | options
        self.variants: dict[tuple[object, ...], CompiledKernel] = {}

    def launch(self, programs: int, *args: Any, num_warps: int = 4) -> None:
        """`kernel[(programs,)](*args)`. Give every argument, the constants too."""
        values, key = [*args], [*args, num_warps]  # the key is all that a variant depends on
        for place in tensor_places(*map(type, args)):
            values[place] = address = (tensor := args[place]).data_ptr()
            key[place] = tensor.dtype, tensor.get_device(), address % 16
        if variant := self.variants.get(tuple(key)):
            variant[programs, 1, 1](*values)
            return
        if len(self.variants) > 4096:  # every new length of batch adds some
            self.variants.clear()
        options = {"num_warps": num_warps, **self.options}
        self.variants[tuple(key)] = self.kernel[(programs,)](*args, **options)

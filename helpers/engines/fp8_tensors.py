"""What FP8 operations take and return. Unlike their kernels, this needs no Triton."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Fp8(NamedTuple):
    """A matrix that stands for `data * inverse_scale`."""

    data: Tensor
    inverse_scale: Tensor  # one number, or [rows, 1]


class RowScales(NamedTuple):
    """A weight's scales, as the matmul of the input gradient needs them.

    That matmul sums over the weight's rows, so their scales cannot be applied after it. Each goes
    into a column of the gradient instead, before its cast, as a share of the largest.
    """

    each: Tensor  # [rows, 1]
    largest: Tensor


class Norm(NamedTuple):
    """All that a norm's backward pass needs, and all that it takes to rebuild its output."""

    normalized: Tensor  # (x - mean) * rstd, in E4M3
    rstd: Tensor
    weight: Tensor
    bias: Tensor | None  # None in an RMSNorm, which subtracts no mean either


class Operand(NamedTuple):
    """One matrix, in each form that some matmul reads. The other forms may be None."""

    rows: Fp8 | None
    columns: Fp8 | None  # its transpose
    plain: Tensor | None  # not in FP8, for biases and LoRA adapters


class Forms(NamedTuple):
    """Which forms of an `Operand` to make."""

    rows: bool = False
    columns: bool = False
    plain: bool = False


@functools.cache
def constant(value: float, device: torch.device) -> Tensor:
    """A scale that never changes."""
    with torch.inference_mode(False):
        return torch.full((), value, dtype=torch.float32, device=device)

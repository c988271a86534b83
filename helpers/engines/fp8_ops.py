"""The fused engine's vocabulary: each function allocates its results and launches one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from helpers.engines import kernels

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
TRITON_DTYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}
# Launch shapes, tuned on an H100.
TILE = {"ROWS": 64, "COLUMNS": 128, "num_warps": 4}
GELU = {"BLOCK": 8192, "num_warps": 4}
NORM = {"elements": 4096, "num_warps": 4}
NORM_BACKWARD = {"elements": 4096, "num_warps": 8, "programs": 264}


class Slot(NamedTuple):
    """How one tensor is cast in this step, and where its amax goes (None: nowhere)."""

    dtype: torch.dtype
    inverse_scale: Tensor
    amax: Tensor | None


class Fp8(NamedTuple):
    """A matrix that stands for `data * inverse_scale`."""

    data: Tensor
    inverse_scale: Tensor


class Norm(NamedTuple):
    """All that a LayerNorm's backward pass needs, and all that it takes to rebuild its output."""

    normal: Tensor  # (x - mean) * rstd, in E4M3
    rstd: Tensor
    gain: Tensor
    shift: Tensor


def matmul(a: Fp8, b: Fp8, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """a @ b.T: FP8 tensor cores want both operands laid out along the sum.

    `fast` leaves the whole sum in the tensor core's short accumulator. That suits a sum of
    mixed signs, but not a weight gradient, whose many tokens may all push one way.
    """
    return torch._scaled_mm(
        a.data, b.data.T, a.inverse_scale, b.inverse_scale, out_dtype=dtype, use_fast_accum=fast
    )


def matmul_to_fp8(a: Fp8, b: Fp8, slot: Slot) -> Fp8:
    """a @ b.T, written in FP8 by the matmul itself. The result's scale rides along with a's."""
    a = Fp8(a.data, a.inverse_scale / slot.inverse_scale)
    return Fp8(matmul(a, b, slot.dtype, fast=True), slot.inverse_scale)


def empty(like: Tensor, slot: Slot, *shape: int) -> Fp8:
    return Fp8(like.new_empty(shape, dtype=slot.dtype), slot.inverse_scale)


def empty_transpose(like: Tensor, slot: Slot, height: int, width: int) -> Fp8:
    """The length of an FP8 matmul's sum must be a multiple of 16."""
    return empty(like, slot, width, height + -height % 16)


def launch_cast(
    slot: Slot,
    x: Tensor | None,
    rows: Tensor | None,
    columns: Tensor | None,
    affine: tuple[Tensor, Tensor] | None = None,
    kept: Fp8 | None = None,
) -> None:
    height, width = kept.data.shape if kept else x.shape  # type: ignore[union-attr]
    tiles = triton.cdiv(height, TILE["ROWS"]) * triton.cdiv(width, TILE["COLUMNS"])
    kernels.cast_tile[(tiles,)](
        *(x, *(affine or [None] * 2), *(kept or [None] * 2)),
        *(rows, columns, slot.inverse_scale, slot.amax),
        *(height, width, 0 if rows is None else rows.stride(0)),
        TRITON_DTYPES[slot.dtype],
        **TILE,
    )


def cast(x: Tensor, slot: Slot) -> Fp8:
    out = empty(x, slot, *x.shape)
    launch_cast(slot, x.contiguous(), out.data, None)
    return out


def cast_gradient(parts: list[Tensor], slot: Slot, gelu_of: Fp8 | None = None) -> tuple[Fp8, Fp8]:
    """A gradient and its transpose. It may come in `parts`, side by side, or through a GELU."""
    (height, width), count = parts[0].shape, len(parts)
    rows = empty(parts[0], slot, height, count * width)
    columns = empty_transpose(parts[0], slot, height, count * width)
    for part, into_rows, into_columns in zip(
        parts, rows.data.split(width, 1), columns.data.split(width, 0), strict=True
    ):
        launch_cast(slot, part.contiguous(), into_rows, into_columns, kept=gelu_of)
    return rows, columns


def rebuild(x: Tensor, slot: Slot, affine: tuple[Tensor, Tensor] | None = None) -> Fp8:
    """The FP8 transpose of x. Forward has already recorded the amax."""
    out = empty_transpose(x, slot, *x.shape)
    launch_cast(slot._replace(amax=None), x.contiguous(), None, out.data, affine)
    return out


def rebuild_norm(norm: Norm, slot: Slot) -> Fp8:
    """The FP8 transpose of a LayerNorm's output."""
    return rebuild(norm.normal, slot, (norm.gain, norm.shift))


def rebuild_gelu(kept: Fp8, slot: Slot) -> Fp8:
    """The FP8 transpose of GELU(kept)."""
    out = empty_transpose(kept.data, slot, *kept.data.shape)
    launch_cast(slot._replace(amax=None), None, None, out.data, kept=kept)
    return out


def gelu_cast(kept: Fp8, kept_slot: Slot, slot: Slot) -> Fp8:
    out, count = empty(kept.data, slot, *kept.data.shape), kept.data.numel()
    kernels.gelu_cast[(triton.cdiv(count, GELU["BLOCK"]),)](
        *kept, kept_slot.amax, *out, slot.amax, count, **GELU
    )
    return out


def whole_rows(width: int, tuning: dict[str, int]) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    rows = max(tuning["elements"] // columns, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": tuning["num_warps"]}


def norm_cast(
    x: Tensor, branch: Tensor | None, gain: Tensor, shift: Tensor, slot: Slot
) -> tuple[Tensor, Fp8, Norm]:
    """x plus the branch, if any; its LayerNorm in FP8; and what to keep for backward."""
    (height, width), out = x.shape, empty(x, slot, *x.shape)
    total = x if branch is None else torch.empty_like(x)
    norm = Norm(torch.empty_like(x, dtype=torch.float8_e4m3fn), gain.new_empty(height), gain, shift)
    shape = whole_rows(width, NORM)
    kernels.norm_cast[(triton.cdiv(height, shape["ROWS"]),)](
        *(x, branch, total, gain, shift, norm.normal, norm.rstd, *out, slot.amax),
        *(height, width, 1e-5),
        **shape,
    )
    return total, out, norm


def norm_backward(grad: Tensor, skip_grad: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """The gradients of x (the skip connection's included), of the gain and of the shift."""
    (height, width), out = grad.shape, torch.empty_like(grad)
    shape = whole_rows(width, NORM_BACKWARD)
    programs = min(triton.cdiv(height, shape["ROWS"]), NORM_BACKWARD["programs"])
    partial_sums = norm.gain.new_empty(programs, 2, width)
    kernels.norm_backward[(programs,)](
        grad, skip_grad.contiguous(), *norm[:3], out, partial_sums, height, width, **shape
    )
    return out, *partial_sums.sum(0)


def update_scales(scale: Tensor, history: Tensor, tops: Tensor) -> None:
    length, count = history.shape
    padded = triton.next_power_of_2(count), triton.next_power_of_2(length)
    kernels.update_scales[(1,)](scale, history, tops, count, length, *padded)

"""The fused engine's Triton kernels. Each does its arithmetic on the way to an FP8 cast.

They are all limited by memory bandwidth, so the arithmetic is free, and a value that is never
written in 16 bits costs nothing. An argument that is None removes its branch at compile time.
"""

# Triton reads a kernel's annotations as instructions, so only the constants can carry one.
# mypy: ignore-errors

import triton
import triton.language as tl

# Without this, each kernel is compiled twice: for amax slots on a 16-byte boundary, and off it.
kernel = triton.jit(do_not_specialize_on_alignment=["amax", "kept_amax"])


@triton.jit
def to_fp8(value, inverse_scale, amax, dtype: tl.constexpr):
    """Cast with the scale that earlier steps chose, and record this step's amax for later ones."""
    if amax is not None:
        # Non-negative floats sort as their bits do, and an integer maximum is a single atomic.
        largest = tl.max(tl.abs(value)).to(tl.int32, bitcast=True)
        tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")
    top: tl.constexpr = 448.0 if dtype == tl.float8e4nv else 57344.0
    scaled = value * (1 / tl.load(inverse_scale))
    return tl.clamp(scaled, -top, top, propagate_nan=tl.PropagateNan.ALL).to(dtype)


@triton.jit
def gelu_gate(x):
    """GELU(x) = x * gate(x). This is the tanh variant, written with a sigmoid."""
    return tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


@kernel
def norm_cast(
    x, gain, shift, out, mean, rstd, inverse_scale, amax, height, width, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """LayerNorm, straight to FP8. Each program takes a few whole rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < height) & (column < width)
    value = tl.load(x + row * width + column, inside, 0.0).to(tl.float32)
    centre = tl.sum(value, 1, keep_dims=True) / width
    value = tl.where(inside, value - centre, 0.0)
    spread = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / width + eps)
    tl.store(mean + row, centre, row < height)
    tl.store(rstd + row, spread, row < height)
    value = value * spread * tl.load(gain + column, column < width, 0.0)
    value = tl.where(inside, value + tl.load(shift + column, column < width, 0.0), 0.0)
    value = to_fp8(value, inverse_scale, amax, out.dtype.element_ty)
    tl.store(out + row * width + column, value, inside)


@kernel
def gelu_cast(
    x, out, inverse_scale, amax, kept, kept_inverse_scale, kept_amax, count, BLOCK: tl.constexpr
):
    """One read, two FP8 writes: GELU(x) for the next matmul, and x itself to keep for backward."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    value = tl.load(x + index, inside, 0.0).to(tl.float32)
    activated = to_fp8(value * gelu_gate(value), inverse_scale, amax, out.dtype.element_ty)
    tl.store(out + index, activated, inside)
    value = to_fp8(value, kept_inverse_scale, kept_amax, kept.dtype.element_ty)
    tl.store(kept + index, value, inside)


@kernel
def cast_tile(
    x, rows, columns, inverse_scale, amax,
    mean, rstd, gain, shift, kept, kept_inverse_scale,
    height, width, rows_stride, padded_height,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Cast a matrix to FP8, and write it as it is (`rows`), transposed (`columns`), or both.

    The matrix is x, LayerNorm(x), GELU(kept) or x * GELU'(kept), according to what is given.
    """
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < height) & (column < width)
    if x is not None:
        value = tl.load(x + row * width + column, inside, 0.0).to(tl.float32)
    if mean is not None:
        value -= tl.load(mean + row, row < height, 0.0)
        value *= tl.load(rstd + row, row < height, 0.0)
        value *= tl.load(gain + column, column < width, 0.0)
        value = tl.where(inside, value + tl.load(shift + column, column < width, 0.0), 0.0)
    if kept is not None:
        hidden = tl.load(kept + row * width + column, inside, 0.0).to(tl.float32)
        hidden *= tl.load(kept_inverse_scale)
        gate = gelu_gate(hidden)
        if x is None:
            value = hidden * gate
        else:
            slope = 1.5957691216 + 0.2140644489 * hidden * hidden
            value *= gate * (1 + hidden * (1 - gate) * slope)
    value = to_fp8(value, inverse_scale, amax, DTYPE)
    if rows is not None:
        tl.store(rows + row * rows_stride + column, value, inside)
    if columns is not None:  # the padding is written too, as zeros
        wanted = (row < padded_height) & (column < width)
        tl.store(columns + column * padded_height + row, value, wanted)


@triton.jit
def norm_backward(
    grad, skip_grad, x, gain, mean, rstd, out, partial_sums, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """LayerNorm's input gradient plus the skip connection's, and a share of its parameters'."""
    column = tl.arange(0, COLUMNS)[None, :]
    gains = tl.load(gain + column, column < width, 0.0)
    gain_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    shift_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = tl.program_id(0) * ROWS
    while first < height:
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, inside = row * width + column, (row < height) & (column < width)
        dy = tl.load(grad + at, inside, 0.0).to(tl.float32)
        normal = tl.load(x + at, inside, 0.0).to(tl.float32)
        skip = tl.load(skip_grad + at, inside, 0.0)
        spread = tl.load(rstd + row, row < height, 0.0)
        normal = (normal - tl.load(mean + row, row < height, 0.0)) * spread
        gain_grad += dy * normal
        shift_grad += dy
        dy *= gains
        drift = tl.sum(dy, 1, keep_dims=True) + normal * tl.sum(dy * normal, 1, keep_dims=True)
        tl.store(out + at, (dy - drift / width) * spread + skip, inside)
        first += tl.num_programs(0) * ROWS
    mine = partial_sums + tl.program_id(0) * 2 * width + column
    tl.store(mine, tl.sum(gain_grad, 0, keep_dims=True), column < width)
    tl.store(mine + width, tl.sum(shift_grad, 0, keep_dims=True), column < width)


@triton.jit
def update_scales(scale, history, tops, count, length, COUNT: tl.constexpr, LENGTH: tl.constexpr):
    """`DelayedScale.update` for all of a block's tensors, in one launch instead of dozens."""
    tensor, age = tl.arange(0, COUNT)[None, :], tl.arange(0, LENGTH)[:, None]
    inside = (tensor < count) & (age < length)
    rolled = tl.load(history + (age + 1) % length * count + tensor, inside, 0.0)
    largest = tl.max(tl.where(rolled == rolled, rolled, 0.0), 0, keep_dims=True)
    usable = (tensor < count) & (largest > 0) & (largest < float("inf"))
    chosen = tl.load(tops + tensor, usable, 1.0) / tl.where(usable, largest, 1.0)
    tl.store(scale + tensor, tl.minimum(chosen, 2.0**126), usable)
    tl.debug_barrier()  # every read of the history must precede every write
    tl.store(history + age * count + tensor, tl.where(age == 0, 0.0, rolled), inside)

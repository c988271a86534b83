"""The fused engine's Triton kernels. Each does its arithmetic on the way to an FP8 cast.

They are all limited by memory bandwidth, so the arithmetic is free, and a value that is never
written in 16 bits costs nothing. An argument that is None removes its branch at compile time.
"""

# Triton reads a kernel's annotations as instructions, so only the constants can carry one.
# mypy: ignore-errors

import triton
import triton.language as tl

from helpers.engines.launch import Launcher

# Without this, each kernel is compiled twice: for amax slots on a 16-byte boundary, and off it.
kernel = triton.jit(do_not_specialize_on_alignment=["amax", "gelu_amax"])

CAST = "{ .reg .b16 a, b; OP a, $2, $1; OP b, $4, $3; mov.b32 $0, {a, b}; }"
CAST_E4M3 = tl.constexpr(CAST.replace("OP", "cvt.rn.satfinite.e4m3x2.f32"))
CAST_E5M2 = tl.constexpr(CAST.replace("OP", "cvt.rn.satfinite.e5m2x2.f32"))


@triton.jit
def record_amax(value, amax):
    """Note this step's largest magnitude, for the scales of later steps, unless it is bad."""
    if amax is not None:
        largest = tl.max(tl.abs(value))
        # Non-negative floats sort as their bits do, and an integer maximum is a single atomic.
        largest = tl.where(largest < float("inf"), largest, 0.0).to(tl.int32, bitcast=True)
        tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")


@triton.jit
def scaled(value, inverse_scale):
    """Apply the scale that earlier steps chose, so that nothing waits for this step's amax.

    The cast that follows clips whatever is too large, even an infinity. But 0 * infinity is NaN.
    """
    return tl.fma(value, 1 / tl.load(inverse_scale), 0 * value)


@triton.jit
def rounded(value, dtype: tl.constexpr):
    """`value.to(dtype)`, which on Ada GPUs rounds twice, through FP16: triton-lang/triton#11753."""
    cast: tl.constexpr = CAST_E4M3 if dtype == tl.float8e4nv else CAST_E5M2
    return tl.inline_asm_elementwise(cast, "=r,f,f,f,f", [value], dtype.value, True, 4)


@triton.jit
def to_fp8(value, inverse_scale, dtype: tl.constexpr):
    return rounded(scaled(value, inverse_scale), dtype)


@triton.jit
def fp8_words(four, dtype: tl.constexpr):
    """Cast four tensors to FP8, into the four bytes of one 32-bit tensor.

    This is assembly for safety's sake. When Triton itself regroups FP8 bytes, as in a transpose,
    its assembler (ptxas 12.8 and 12.9) puts stray bytes among them: triton-lang/triton#11111.
    """
    cast: tl.constexpr = CAST_E4M3 if dtype == tl.float8e4nv else CAST_E5M2
    return tl.inline_asm_elementwise(cast, "=r,f,f,f,f", four, tl.int32, True, 1)


@triton.jit
def gelu_gate(x):
    """GELU(x) = x * gate(x). The hardware's tanh is good to 11 bits, and FP8 keeps 4."""
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    tanh = tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1
    )
    return 0.5 + 0.5 * tanh


@triton.jit
def addresses(row, column, width):
    """Each thread takes 8 neighbours from every tensor, so that none needs reshuffling."""
    return tl.max_contiguous(row * width + column, (1, 8))


@kernel
def norm_cast(
    x, branch, total, weight, bias, normalized, rstd, out, inverse_scale, amax,
    height, width, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """LayerNorm of x, or of total = x + branch, straight to FP8. A program takes whole rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :] + tl.zeros((ROWS, 1), tl.int32)
    at, inside = addresses(row, column, width), (row < height) & (column < width)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    if branch is not None:
        value += tl.load(branch + at, inside, 0.0)
        tl.store(total + at, value, inside)
    value = tl.where(inside, value - tl.sum(value, 1, keep_dims=True) / width, 0.0)
    spread = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / width + eps)
    value *= spread
    tl.store(rstd + row, spread, row < height)
    # Unit variance and at most sqrt(width) in size: E4M3 holds this without a scale.
    tl.store(normalized + at, rounded(value, tl.float8e4nv), inside)
    value *= tl.load(weight + column, column < width, 0.0)
    value = tl.where(inside, value + tl.load(bias + column, column < width, 0.0), 0.0)
    if inverse_scale is None:  # the output is not in FP8
        tl.store(out + at, value, inside)
    else:
        tl.store(out + at, to_fp8(value, inverse_scale, out.dtype.element_ty), inside)
    record_amax(value, amax)


@kernel
def gelu_cast(
    gelu_input, gelu_inverse_scale, gelu_amax, out, inverse_scale, amax, count, BLOCK: tl.constexpr
):
    """FP8 in, GELU in FP32, FP8 out: one byte read and one written, and both amaxes noted."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    hidden = tl.load(gelu_input + at, at < count, 0.0).to(tl.float32) * tl.load(gelu_inverse_scale)
    activated = hidden * gelu_gate(hidden)
    tl.store(out + at, to_fp8(activated, inverse_scale, out.dtype.element_ty), at < count)
    record_amax(hidden, gelu_amax)
    record_amax(activated, amax)


@triton.jit
def read(x, weight, bias, gelu_input, gelu_inverse_scale, row, column, height, width):
    """By what is given: x, x * weight + bias, GELU(gelu_input), or x * GELU'(gelu_input)."""
    at, inside = row * width + column, (row < height) & (column < width)
    if x is not None:
        value = tl.load(x + at, inside, 0.0).to(tl.float32)
    if weight is not None:
        value *= tl.load(weight + column, column < width, 0.0)
    if bias is not None:
        value = tl.where(inside, value + tl.load(bias + column, column < width, 0.0), 0.0)
    if gelu_input is not None:
        hidden = tl.load(gelu_input + at, inside, 0.0).to(tl.float32) * tl.load(gelu_inverse_scale)
        gate = gelu_gate(hidden)
        if x is None:
            value = hidden * gate
        else:
            slope = 1.5957691216 + 0.2140644489 * hidden * hidden
            value *= gate * (1 + hidden * (1 - gate) * slope)
    return value


@triton.jit
def tile(width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The rows and the columns of this program's tile."""
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def store_tile(
    four, rows, columns, inverse_scale, word, column, height, width, stride, offset,
    DTYPE: tl.constexpr, factors=None,
):  # fmt: skip
    """Write a tile in FP8, `offset` columns to the right. `four[i]` is its rows 4 * word + i.

    The transpose moves 32-bit words that hold four rows each, which is quicker than moving bytes.
    `factors` multiply the columns of `rows`, and not the transpose.
    """
    values = ()
    for byte in tl.static_range(4):
        values += (four[byte] if inverse_scale is None else scaled(four[byte], inverse_scale),)
    if rows is not None:
        for byte in tl.static_range(4):
            row = 4 * word + byte
            inside = (row < height) & (column < width)
            value = values[byte] if factors is None else values[byte] * factors
            tl.store(rows + row * stride + offset + column, rounded(value, DTYPE), inside)
    if columns is not None:  # the padding is written too, as zeros
        at = (offset + column) * (tl.cdiv(height, 16) * 4) + word
        wanted = (word < tl.cdiv(height, 16) * 4) & (column < width)
        tl.store(columns.to(tl.pointer_type(tl.int32)) + at, fp8_words(values, DTYPE), wanted)


@kernel
def cast_tile(
    x, weight, bias, gelu_input, gelu_inverse_scale, rows, columns, inverse_scale, amax,
    height, width, rows_stride,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    gelu_columns=None, gelu_out_scale=None,
):  # fmt: skip
    """Cast what `read` gives to FP8, and write it as it is (`rows`), transposed, or both.

    `gelu_columns` gets the transpose of GELU(gelu_input), which shares most of the work.
    """
    word, column = tile(width, ROWS // 4, COLUMNS)
    four, gelus = (), ()
    largest = tl.zeros((ROWS // 4, COLUMNS), tl.float32)
    for byte in tl.static_range(4):
        row = 4 * word + byte
        value = read(x, weight, bias, gelu_input, gelu_inverse_scale, row, column, height, width)
        largest = tl.maximum(largest, tl.abs(value))
        four += (value,)
        if gelu_columns is not None:
            gelus += (
                read(None, None, None, gelu_input, gelu_inverse_scale, row, column, height, width),
            )
    if gelu_columns is not None:
        tl.debug_barrier()  # `rows` may overwrite `gelu_input`, so every read must come first
        kind: tl.constexpr = gelu_columns.dtype.element_ty
        store_tile(
            gelus, None, gelu_columns, gelu_out_scale, word, column, height, width, 0, 0, kind
        )
    store_tile(
        four, rows, columns, inverse_scale, word, column, height, width, rows_stride, 0, DTYPE
    )
    record_amax(largest, amax)


@Launcher
@triton.jit(do_not_specialize=["height"])
def norm_backward(
    grad, skip_grad, normalized, rstd, weight, out, partial_sums, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CENTERED: tl.constexpr = True,
):  # fmt: skip
    """A norm's input gradient plus the skip connection's, and a share of its parameters'.

    It is a LayerNorm if `CENTERED`, and otherwise an RMSNorm, which has no mean and no bias.
    """
    column = tl.arange(0, COLUMNS)[None, :] + tl.zeros((ROWS, 1), tl.int32)
    weights = tl.load(weight + column, column < width, 0.0)
    weight_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Stages fetch the next rows into shared memory while these are summed, if there is room.
    stages: tl.constexpr = 3 if ROWS * COLUMNS <= 4096 else 1
    stride = tl.num_programs(0) * ROWS
    for first in tl.range(tl.program_id(0) * ROWS, height, stride, num_stages=stages):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, inside = addresses(row, column, width), (row < height) & (column < width)
        dy = tl.load(grad + at, inside, 0.0).to(tl.float32)
        normal = tl.load(normalized + at, inside, 0.0).to(tl.float32)
        skip = 0.0 if skip_grad is None else tl.load(skip_grad + at, inside, 0.0)
        spread = tl.load(rstd + row, row < height, 0.0)
        weight_grad += dy * normal
        bias_grad += dy
        dy *= weights
        along_normal = tl.sum(dy * normal, 1, keep_dims=True) / width
        if CENTERED:
            dy -= tl.sum(dy, 1, keep_dims=True) / width
        dx = (dy - normal * along_normal) * spread
        tl.store(out + at, dx + skip, inside)
    column = tl.arange(0, COLUMNS)[None, :]
    mine = partial_sums + tl.program_id(0) * (2 if CENTERED else 1) * width + column
    tl.store(mine, tl.sum(weight_grad, 0, keep_dims=True), column < width)
    if CENTERED:
        tl.store(mine + width, tl.sum(bias_grad, 0, keep_dims=True), column < width)


@triton.jit
def update_scales(scale, history, limits, count, length, COUNT: tl.constexpr, LENGTH: tl.constexpr):
    """`DelayedScale.update` for all of a block's tensors, in one launch instead of dozens."""
    tensor, age = tl.arange(0, COUNT)[None, :], tl.arange(0, LENGTH)[:, None]
    seen = tl.load(history + tensor, tensor < count, 0.0).to(tl.int32, bitcast=True) != 0
    inside = seen & (age < length)
    rolled = tl.load(history + (age + 1) % length * count + tensor, inside, 0.0)
    largest = tl.max(tl.where(rolled == rolled, rolled, 0.0), 0, keep_dims=True)
    usable = (largest > 0) & (largest < float("inf"))
    chosen = tl.load(limits + tensor, usable, 1.0) / tl.where(usable, largest, 1.0)
    tl.store(scale + tensor, tl.minimum(chosen, 2.0**126), usable)
    tl.debug_barrier()  # every read of the history must precede every write
    tl.store(history + age * count + tensor, tl.where(age == 0, 0.0, rolled), inside)

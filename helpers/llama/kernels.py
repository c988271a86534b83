"""The fused Llama layer's Triton kernels. `emulated_ops` says in PyTorch what each one computes.

An argument that is None removes its branch at compile time.
"""

# Triton reads a kernel's annotations as instructions, so only the constants can carry one.
# mypy: ignore-errors

from functools import partial

import triton
import triton.language as tl

from helpers.engines.kernels import addresses, rounded, store_tile, tile
from helpers.engines.launch import Launcher

E4M3, E5M2 = tl.constexpr(tl.float8e4nv), tl.constexpr(tl.float8e5)
RECIPROCAL = tl.constexpr("rcp.approx.ftz.f32 $0, $1;")  # one instruction, and off by one bit


def kernel(function, **options) -> Launcher:
    """The number of tokens changes from batch to batch, and must not cause a new compilation."""
    varying = ["height", "positions", "b_start", "c_start", "threshold"]
    return Launcher(triton.jit(function, do_not_specialize=varying), **options)


@triton.jit
def power_of_two_scale(largest, DTYPE: tl.constexpr):
    """Both formats end at 1.75 times a power of two. A larger mantissa carries upward."""
    bits = (largest.to(tl.int32, bitcast=True) + 0x1F_FFFF) & 0x7F80_0000
    power: tl.constexpr = 2.0**-8 if DTYPE == E4M3 else 2.0**-15
    return tl.maximum(bits.to(tl.float32, bitcast=True) * power, 2.0**-100)


@triton.jit
def load_stacked(a, b, c, b_start, c_start, row, column, height, width):
    """Read up to three matrices as if they were one, each below the last."""
    start = a + row * width
    if b is not None:
        start = tl.where(row < b_start, start, b + (row - b_start) * width)
    if c is not None:
        start = tl.where(row < c_start, start, c + (row - c_start) * width)
    return tl.load(start + column, (row < height) & (column < width), 0.0).to(tl.float32)


@triton.jit
def load_per_row(values, row, height, other):
    """As a vector: a load in the tile's own shape is repeated for each of its columns."""
    row = tl.max(row, 1)
    return tl.load(values + row, row < height, other)[:, None]


@triton.jit
def store_plain(plain, value, row, column, height, width, stride):
    if plain is not None:
        tl.store(plain + row * stride + column, value, (row < height) & (column < width))


@triton.jit
def weight_shares(weight_scales, largest, column, width):
    """What each column of a gradient is multiplied by, for the matmul with the weight's codes."""
    return tl.load(weight_scales + column, column < width, 0.0) * tl.div_rn(1.0, tl.load(largest))


@kernel
def measure(
    x, token_scale, scale, DTYPE: tl.constexpr,
    height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Raise `scale` until this tile fits. With `token_scale`, until SwiGLU's gradient does."""
    row, column = tile(width, ROWS, COLUMNS)
    size = tl.abs(load_stacked(x, None, None, 0, 0, row, column, height, width))
    if token_scale is not None:
        size *= 512 * load_per_row(token_scale, row, height, 0.0)
    # Positive floats sort as their bits do, and an integer maximum is a single atomic.
    needed = power_of_two_scale(tl.max(size), DTYPE).to(tl.int32, bitcast=True)
    tl.atomic_max(scale.to(tl.pointer_type(tl.int32)), needed, sem="relaxed")


@kernel
def cast_stacked(
    a, b, c, b_start, c_start, norm_weight, row_scales, rows, columns, plain, scale,
    weight_scales, largest, DTYPE: tl.constexpr,
    height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Cast a tile, after multiplying it by `norm_weight` or dividing it by `row_scales`."""
    word, column = tile(width, ROWS // 4, COLUMNS)
    four, shares = (), None
    for byte in tl.static_range(4):
        row = 4 * word + byte
        value = load_stacked(a, b, c, b_start, c_start, row, column, height, width)
        if norm_weight is not None:
            value *= tl.load(norm_weight + column, column < width, 0.0).to(tl.float32)
        if row_scales is not None:
            value *= tl.div_rn(1.0, load_per_row(row_scales, row, height, 1.0))
        store_plain(plain, value, row, column, height, width, width)
        four += (value,)
    if weight_scales is not None:
        shares = weight_shares(weight_scales, largest, column, width)
    store_tile(four, rows, columns, scale, word, column, height, width, width, 0, DTYPE, shares)


@triton.jit
def whole_rows(height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :] + tl.zeros((ROWS, 1), tl.int32)
    return row, column, (row < height) & (column < width)


@triton.jit
def exact_scales(size):
    """Under these, each row's largest value is E4M3's largest."""
    return tl.maximum(tl.max(size, 1, keep_dims=True) * (1 / 448), 2.0**-100)


@triton.jit
def token_scales(size, scales, row, height):
    """Note the scale of each row, and return what to multiply the row by."""
    scale = exact_scales(size)
    tl.store(scales + row, scale, row < height)
    return tl.div_rn(1.0, scale)


@kernel
def rms_norm(
    x, weight, normalized, rstd, out, scales, plain, residual, eps, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With a `residual`, the sum goes to `plain`, and there is no output in FP8."""
    row, column, inside = whole_rows(height, width, ROWS, COLUMNS)
    at = addresses(row, column, width)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    weights = tl.load(weight + column, column < width, 0.0).to(tl.float32)
    spread = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / width + eps)
    tl.store(rstd + row, spread, row < height)
    value *= spread
    tl.store(normalized + at, rounded(value, E4M3), inside)
    value *= weights
    if residual is None:
        factor = token_scales(tl.abs(value), scales, row, height)
        tl.store(out + at, rounded(value * factor, E4M3), inside)
    else:
        value += tl.load(residual + at, inside, 0.0)
    if plain is not None:
        tl.store(plain + at, value, inside)


@kernel
def cast_tokens(x, out, scales, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = whole_rows(height, width, ROWS, COLUMNS)
    at = addresses(row, column, width)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    factor = token_scales(tl.abs(value), scales, row, height)
    tl.store(out + at, rounded(value * factor, E4M3), inside)


@kernel
def cast_weights(
    a, b, c, b_start, c_start, out, scales, SHIFT: tl.constexpr, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program holds whole rows, so it can find their scales without a second pass."""
    row, column, inside = whole_rows(height, width, ROWS, COLUMNS)
    value = load_stacked(a, b, c, b_start, c_start, row, column, height, width)
    scale = exact_scales(tl.abs(value))
    checksum = tl.sum(value.to(tl.int32, bitcast=True), 1, keep_dims=True)
    scale *= 1 + (((checksum >> SHIFT) * 40503) & 0xFFFF).to(tl.float32) * 2.0**-16  # `dither`
    tl.store(scales + row, scale, row < height)
    tl.store(out + row * width + column, rounded(value * tl.div_rn(1.0, scale), E4M3), inside)


@kernel
def add_matmul(
    total, a, a_scale, b, b_scale, length, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """total += a @ b.T. As in cuBLAS, the tensor core's sum moves into FP32 every 128 terms."""
    row, column = tile(width, ROWS, COLUMNS)
    term, product = tl.arange(0, 128), tl.zeros((ROWS, COLUMNS), tl.float32)
    a += tl.where(row < height, row, 0) * length + term[None, :]
    b += tl.where(column < width, column, 0) * length + term[:, None]
    scale = tl.load(a_scale) * tl.load(b_scale)
    for first in range(0, length, 128):
        left = tl.load(a + first, term[None, :] < length - first, 0.0)
        right = tl.load(b + first, term[:, None] < length - first, 0.0)
        product += tl.dot(left, right) * scale  # scaled here, or Triton would join the two sums
    total, inside = total + row * width + column, (row < height) & (column < width)
    tl.store(total, tl.load(total, inside) + product, inside)


@triton.jit
def hashed(x):
    x = (x ^ (x >> 16)) * 0x45D9F3B
    x = (x ^ (x >> 16)) * 0x45D9F3B
    return x ^ (x >> 16)


@kernel
def dropout(
    x, copies, seed, threshold, COUNT: tl.constexpr, BACKWARD: tl.constexpr, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write masked copies of x side by side. Backward masks the copies, and adds them to x."""
    row, column = tile(width, ROWS, COLUMNS)
    at, inside = row * width + column, (row < height) & (column < width)
    value, key = tl.load(x + at, inside).to(tl.float32), hashed((row + tl.load(seed)).to(tl.uint32))
    for copy in tl.static_range(COUNT):
        place = column + copy * width
        kept = (hashed(key + place.to(tl.uint32)) >> 8).to(tl.int32) >= threshold
        own = copies + row * (COUNT * width) + place
        if BACKWARD:
            value += tl.where(kept, tl.load(own, inside).to(tl.float32), 0.0)
        else:
            tl.store(own, tl.where(kept, value, 0.0), inside)
    if BACKWARD:
        tl.store(x + at, value, inside)


@triton.jit
def exp(x):
    """`tl.exp` takes twice the instructions, to keep results below 1e-38."""
    return tl.exp2(1.4426950409 * x)


@triton.jit
def opening(gate, GELU: tl.constexpr):
    """SiLU(gate) / gate, or the same for GELU's tanh approximation."""
    total = 1 + exp(-gate * (1.5957691216 + 0.0713548163 * gate * gate if GELU else 1))
    return tl.inline_asm_elementwise(RECIPROCAL, "=f,f", [total], tl.float32, True, 1)


@triton.jit
def load_gate_and_up(gate_up, row, column, height, width, GELU: tl.constexpr):
    """Gate, up, and activation(gate) * up."""
    at, inside = addresses(row, column, 2 * width), (row < height) & (column < width)
    gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + width + at, inside, 0.0).to(tl.float32)
    return gate, up, gate * opening(gate, GELU) * up


@kernel
def swiglu(
    gate_up, saved, saved_scales, out, out_scales, plain, GELU: tl.constexpr, PIECES: tl.constexpr,
    height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes a whole token, so it can find that token's scales by itself.

    A token too wide for the registers comes in pieces, and all but the last are read twice.
    """
    row, first, _ = whole_rows(height, width, ROWS, COLUMNS)
    largest_saved, largest = 0.0, 0.0
    for piece in tl.static_range(PIECES):
        column = first + piece * COLUMNS
        gate, up, value = load_gate_and_up(gate_up, row, column, height, width, GELU)
        size = tl.maximum(tl.abs(gate), tl.abs(up))
        largest_saved = tl.maximum(largest_saved, tl.max(size, 1, keep_dims=True))
        largest = tl.maximum(largest, tl.max(tl.abs(value), 1, keep_dims=True))
    saved_factor = token_scales(largest_saved, saved_scales, row, height)
    factor = token_scales(largest, out_scales, row, height)
    for piece in tl.static_range(PIECES - 1, -1, -1):
        column = first + piece * COLUMNS
        if piece < PIECES - 1:
            gate, up, value = load_gate_and_up(gate_up, row, column, height, width, GELU)
        at, pair_at = addresses(row, column, width), addresses(row, column, 2 * width)
        inside = (row < height) & (column < width)
        tl.store(saved + pair_at, rounded(gate * saved_factor, E4M3), inside)
        tl.store(saved + width + pair_at, rounded(up * saved_factor, E4M3), inside)
        tl.store(out + at, rounded(value * factor, E4M3), inside)
        if plain is not None:
            tl.store(plain + at, value, inside)


@partial(kernel, maxnreg=80)  # with a few registers more, a third fewer programs would run at once
def swiglu_backward(
    grad, saved, saved_scales, rows, columns, plain, scale, weight_scales, largest,
    out_columns, out_plain, out_scale, GELU: tl.constexpr,
    height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    word, column = tile(width, ROWS // 4, COLUMNS)
    d_gates, d_ups, outs, scale = (), (), (), tl.load(scale)
    for byte in tl.static_range(4):
        row = 4 * word + byte
        inside, pair_at = (row < height) & (column < width), addresses(row, column, 2 * width)
        token_scale = load_per_row(saved_scales, row, height, 0.0)
        gate = tl.load(saved + pair_at, inside, 0.0).to(tl.float32) * token_scale
        up = tl.load(saved + width + pair_at, inside, 0.0).to(tl.float32) * token_scale
        d_out = tl.load(grad + row * width + column, inside, 0.0).to(tl.float32) * (1 / scale)
        sigmoid = opening(gate, GELU)
        activated = gate * sigmoid
        bend = activated * (1 - sigmoid)
        if GELU:
            bend *= 1.5957691216 + 0.2140644489 * gate * gate
        d_gates += (d_out * up * (sigmoid + bend),)
        d_ups += (d_out * activated,)
        outs += (activated * up,)
    for byte in tl.static_range(4):
        row = 4 * word + byte
        store_plain(plain, d_gates[byte] * scale, row, column, height, width, 2 * width)
        if plain is not None:
            store_plain(plain + width, d_ups[byte] * scale, row, column, height, width, 2 * width)
        store_plain(out_plain, outs[byte], row, column, height, width, width)
    shares = weight_shares(weight_scales, largest, column, width)
    store_tile(
        d_gates, rows, columns, None, word, column, height, width, 2 * width, 0, E5M2, shares
    )
    shares = weight_shares(weight_scales + width, largest, column, width)
    store_tile(
        d_ups, rows, columns, None, word, column, height, width, 2 * width, width, E5M2, shares
    )
    store_tile(outs, None, out_columns, out_scale, word, column, height, width, width, 0, E4M3)


@triton.jit
def head_weights(q_weight, k_weight, is_query, column, inside):
    of_q, of_k = tl.load(q_weight + column, inside, 0.0), tl.load(k_weight + column, inside, 0.0)
    return tl.where(is_query, of_q.to(tl.float32), of_k.to(tl.float32))


@triton.jit
def store_head_sums(sums, value, is_query, column, inside, SIZE: tl.constexpr):
    """The sum over Q's heads, and after it the sum over the others."""
    tl.store(sums + column, tl.sum(tl.where(is_query, value, 0.0), 0, keep_dims=True), inside)
    sums += SIZE
    tl.store(sums + column, tl.sum(tl.where(is_query, 0.0, value), 0, keep_dims=True), inside)


@kernel
def rotate(
    qkv, q, k, v, cos, sin, positions, q_weight, k_weight, normalized, rstd, q_eps, k_eps, sums,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One token's heads, from `qkv` to q, k and v. Backward goes, and turns, the other way.

    A head is held as `HALF` pairs of values, of which the first `PAIRS` turn. With weights, the
    heads of Q and K pass an RMSNorm before they turn.
    """
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    heads: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    size: tl.constexpr = 2 * HALF
    is_query, is_value, in_head = head < Q_HEADS, head >= Q_HEADS + KV_HEADS, column < HALF
    inside, turns = (head < heads) & in_head, column < PAIRS
    kv_at = (token * KV_HEADS + head - Q_HEADS) * size
    apart = tl.where(is_value, v + kv_at - KV_HEADS * size, k + kv_at)
    apart = tl.where(is_query, q + (token * Q_HEADS + head) * size, apart)
    joined = qkv + (token * heads + head) * size
    low, high = column, column + HALF
    if PAIRS < HALF:
        low, high = tl.where(turns, low, column + PAIRS), tl.where(turns, column + PAIRS, high)
    angle_at = token % positions * (2 * PAIRS) + column
    cosine = tl.where(is_value, 1.0, tl.load(cos + angle_at, turns, 1.0).to(tl.float32))
    sine = tl.where(is_value, 0.0, tl.load(sin + angle_at, turns, 0.0).to(tl.float32))
    if BACKWARD:
        source, target, sine = apart, joined, -sine
    else:
        source, target = joined, apart
    first = tl.load(source + low, inside, 0.0).to(tl.float32)
    second = tl.load(source + high, inside, 0.0).to(tl.float32)
    if BACKWARD:
        first, second = first * cosine - second * sine, second * cosine + first * sine
    if q_weight is not None:
        row, is_normed = token * (Q_HEADS + KV_HEADS) + head, head < Q_HEADS + KV_HEADS
        low_at, high_at, normed = row * size + low, row * size + high, is_normed & in_head
        if PAIRS == HALF and COLUMNS >= 8:
            low_at, high_at = addresses(row, low, size), addresses(row, high, size)
        low_weight = head_weights(q_weight, k_weight, is_query, low, in_head)
        high_weight = head_weights(q_weight, k_weight, is_query, high, in_head)
        if BACKWARD:
            spread = tl.load(rstd + row, is_normed, 0.0)
            low_normal = tl.load(normalized + low_at, normed, 0.0).to(tl.float32)
            high_normal = tl.load(normalized + high_at, normed, 0.0).to(tl.float32)
            sums += token * 2 * size
            store_head_sums(sums, first * low_normal, is_query, low, in_head, size)
            store_head_sums(sums, second * high_normal, is_query, high, in_head, size)
            new_first, new_second = first * low_weight, second * high_weight
            along = tl.sum(new_first * low_normal + new_second * high_normal, 1, keep_dims=True)
            new_first = (new_first - low_normal * (along / size)) * spread
            new_second = (new_second - high_normal * (along / size)) * spread
        else:
            squares = tl.sum(first * first + second * second, 1, keep_dims=True)
            spread = tl.rsqrt(squares / size + tl.where(is_query, q_eps, k_eps))
            tl.store(rstd + row, spread, is_normed)
            tl.store(normalized + low_at, rounded(first * spread, E4M3), normed)
            tl.store(normalized + high_at, rounded(second * spread, E4M3), normed)
            new_first, new_second = first * spread * low_weight, second * spread * high_weight
        first, second = tl.where(is_value, first, new_first), tl.where(is_value, second, new_second)
    if not BACKWARD:
        first, second = first * cosine - second * sine, second * cosine + first * sine
    tl.store(target + low, first, inside)
    tl.store(target + high, second, inside)


@kernel
def cross_entropy(logits, labels, losses, grad, scale, excess, width, THREADS: tl.constexpr):
    """A token's loss, and its gradient: the softmax, less 1 at the label. With a `scale`, in E5M2.

    The log-sum-exp takes one pass: a running sum is rescaled as its maximum grows. Each thread has
    its own, over 2 x 8 logits at a time, so that none waits for another.
    """
    token = tl.program_id(0).to(tl.int64)
    start, pieces = logits + token * width, tl.cdiv(width, 16 * THREADS)
    place = tl.arange(0, 2)[:, None, None] * THREADS + tl.arange(0, THREADS)[None, :, None]
    place = 8 * place + tl.arange(0, 8)[None, None, :]
    largest, total = tl.full((THREADS,), -3e38, tl.float32), tl.zeros((THREADS,), tl.float32)
    for piece in range(pieces):
        column = piece * 16 * THREADS + place
        value = tl.load(start + column, column < width, float("-inf")).to(tl.float32)
        grown = tl.maximum(largest, tl.max(tl.max(value, 2), 0))
        total *= exp(largest - grown)
        total += tl.sum(tl.sum(exp(value - grown[None, :, None]), 2), 0)
        largest = grown
    top, label = tl.max(largest), tl.load(labels + token)
    log_sum = top + tl.log(tl.sum(total * exp(largest - top)))
    chosen = tl.load(start + label, (label >= 0) & (label < width), float("nan")).to(tl.float32)
    tl.store(losses + token, tl.where(label == -100, 0.0, log_sum - chosen))
    if grad is not None:
        tl.debug_barrier()  # `grad` may overwrite the logits
        sums, label = tl.zeros((THREADS,), tl.float32), label.to(tl.int32)
        for piece in range(pieces):  # from the end, which is still in the cache
            column = (pieces - 1 - piece) * 16 * THREADS + place
            inside = column < width
            value = tl.load(start + column, inside, float("-inf"), eviction_policy="evict_first")
            value = exp(value.to(tl.float32) - log_sum)
            value = tl.where(label == -100, 0.0, tl.where(column == label, value - 1, value))
            if scale is not None:
                value = rounded(value * (1 / tl.load(scale)), E5M2)
                sums += tl.sum(tl.sum(value.to(tl.float32), 2), 0)
            tl.store(grad + token * width + column, value, inside, eviction_policy="evict_first")
        if scale is not None:
            tl.store(excess + token, tl.sum(sums) * tl.load(scale))

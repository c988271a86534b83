"""`Ops` on real FP8. Each operation allocates, and launches kernels.

`matmul` and `norm_backward` are shared with the GPT.
"""

# `Forms` decides which parts of an `Operand` are None, and mypy cannot follow that.
# mypy: no-strict-optional

from collections.abc import Sequence

import torch
from torch import Tensor

from helpers.engines.fp8_ops import TRITON_DTYPES, Tile, whole_rows
from helpers.engines.fp8_ops import matmul as matmul
from helpers.engines.fp8_ops import norm_backward as norm_backward
from helpers.engines.fp8_tensors import (
    DTYPES,
    Forms,
    Fp8,
    Norm,
    Operand,
    RowScales,
    constant,
)
from helpers.engines.launch import Launcher
from helpers.llama import kernels
from helpers.numerics.scaling import dither_shift

CHUNK = 4096
E4M3, E5M2 = DTYPES["e4m3"], DTYPES["e5m2"]
# Launch shapes, tuned on an H100 and an H200.
CAST, TRANSPOSE_WEIGHTS, STREAM = Tile(128, 128, 8), Tile(64, 64, 4), Tile(16, 512, 4)
SWIGLU_BACKWARD, DROPOUT, MATMUL = Tile(32, 128, 8), Tile(8, 512, 4), Tile(128, 64, 8)
LOGIT_WARPS = 32  # so few tokens run at once that their logits stay in the cache
TOKENS = 4096, 4  # for `whole_rows`
WIDEST_TOKEN = 16384  # whose gate and up fit in a program's registers
SWIGLU_PIECE = Tile(1, 8192, 16)  # of a wider one
NO_NORMS = (None,) * 7  # for the rotation's kernel


def by_tiles(kernel: Launcher, tile: Tile, size: Sequence[int], *args: object) -> None:
    """Launch a program for each tile of a matrix of this size."""
    (height, width), (rows, columns, warps) = size, tile
    count = -(-height // rows) * -(-width // columns)
    kernel.launch(count, *args, height, width, rows, columns, num_warps=warps)


def stacked(parts: list[Tensor]) -> tuple[Sequence[int], tuple[Tensor | int | None, ...]]:
    """The size of up to three matrices, each below the last, and how a kernel is given them."""
    a, b, c, *_ = *parts, None, None
    if b is None:
        return a.shape, (a.contiguous(), None, None, None, None)
    if not a.dtype == b.dtype == parts[-1].dtype:  # only some have master weights
        return stacked([part.float() for part in parts])
    b_start, width = a.shape
    a, b, c_start = a.contiguous(), b.contiguous(), b_start + b.shape[0]
    if c is None:
        return (c_start, width), (a, b, None, b_start, None)
    return (c_start + c.shape[0], width), (a, b, c.contiguous(), b_start, c_start)


def allocate(
    like: Tensor,
    size: Sequence[int],
    fp8: torch.dtype,
    forms: Forms,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    height, width = size
    padded = height + -height % 16  # the length of an FP8 matmul's sum
    return (
        like.new_empty((height, width), dtype=fp8) if forms.rows else None,
        like.new_empty((width, padded), dtype=fp8) if forms.columns else None,
        like.new_empty((height, width), dtype=dtype) if forms.plain and dtype else None,
    )


def operand(
    rows: Tensor | None, columns: Tensor | None, plain: Tensor | None, scale: Tensor
) -> Operand:
    return Operand(
        None if rows is None else Fp8(rows, scale),
        None if columns is None else Fp8(columns, scale),
        plain,
    )


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def add_matmul(total: Tensor, a: Fp8, b: Fp8) -> None:
    by_tiles(kernels.add_matmul, MATMUL, total.shape, total, *a, *b, a.data.shape[1])


def measure(x: Tensor, dtype: torch.dtype, token_scale: Tensor | None = None) -> Tensor:
    scale = x.new_zeros((), dtype=torch.float32)
    by_tiles(kernels.measure, STREAM, x.shape, x, token_scale, scale, TRITON_DTYPES[dtype])
    return scale


def launch_cast(
    parts: list[Tensor],
    out: tuple[Tensor | None, ...],
    scale: Tensor,
    norm_weight: Tensor | None = None,
    row_scales: Tensor | None = None,
    weight: RowScales | None = None,
) -> None:
    """Fill the forms in `out`. A gradient comes with its `weight`'s scales."""
    (rows, columns, plain), (size, source) = out, stacked(parts)
    if rows is not None or columns is not None or plain is not None:
        dtype = TRITON_DTYPES[E5M2 if weight or parts[0].dtype == E5M2 else E4M3]
        arguments = *source, norm_weight, row_scales, *out, scale, *(weight or (None, None)), dtype
        tile = CAST if row_scales is None else TRANSPOSE_WEIGHTS
        by_tiles(kernels.cast_stacked, tile, size, *arguments)


def cast(x: Tensor, forms: Forms, scale: Tensor | None = None) -> Operand:
    x = x.contiguous()
    scale = measure(x, E4M3) if scale is None else scale
    launch_cast([x], out := allocate(x, x.shape, E4M3, forms), scale)
    return operand(out[0], out[1], x if forms.plain else None, scale)


def cast_gradient(grad: Tensor, forms: Forms, weight: RowScales) -> Operand:
    scale = measure(grad := grad.contiguous(), E5M2)
    launch_cast([grad], out := allocate(grad, grad.shape, E5M2, forms), scale, weight=weight)
    return operand(out[0], out[1], grad if forms.plain else None, scale)


def cast_weights(parts: list[Tensor], out: Fp8 | None = None) -> Fp8:
    (size, source), first = stacked(parts), parts[0]
    out = out or Fp8(first.new_empty(size, dtype=E4M3), floats(first, size[0], 1))
    arguments = *source, *out, dither_shift(parts)
    by_tiles(kernels.cast_weights, whole_rows(size[1], *TOKENS), size, *arguments)
    return out


def transpose(parts: list[Tensor], scales: Tensor | None, out: Tensor | None = None) -> Tensor:
    first = parts[0]
    if out is None:
        size = first.shape if scales is None else (scales.shape[0], first.shape[1])
        out = allocate(first, size, first.dtype if scales is None else E4M3, Forms(columns=True))[1]
    launch_cast(parts, (None, out, None), constant(1.0, first.device), row_scales=scales)
    return out


def cast_tokens(x: Tensor) -> Fp8:
    out = Fp8(torch.empty_like(x, dtype=E4M3), floats(x, x.shape[0], 1))
    by_tiles(kernels.cast_tokens, whole_rows(x.shape[1], *TOKENS), x.shape, x, *out)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float, forms: Forms) -> tuple[Operand, Norm]:
    codes, rstd = torch.empty_like(x, dtype=E4M3), floats(x, x.shape[0], 1)
    out, normalized = Fp8(codes, torch.empty_like(rstd)), torch.empty_like(codes)
    plain = torch.empty_like(x) if forms.plain else None
    arguments = x, weight, normalized, rstd, *out, plain, None, eps
    by_tiles(kernels.rms_norm, whole_rows(x.shape[1], *TOKENS), x.shape, *arguments)
    return Operand(out, None, plain), Norm(normalized, rstd, weight, None)


def add_norm(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Norm]:
    norm = Norm(torch.empty_like(x, dtype=E4M3), floats(x, x.shape[0], 1), weight, None)
    out = torch.empty_like(residual)
    arguments = x, weight, norm.normalized, norm.rstd, None, None, out, residual, eps
    by_tiles(kernels.rms_norm, whole_rows(x.shape[1], *TOKENS), x.shape, *arguments)
    return out, norm


def rebuild_rms_norm(norm: Norm, scale: Tensor, forms: Forms, dtype: torch.dtype) -> Operand:
    out = allocate(scale, norm.normalized.shape, E4M3, forms, dtype)
    launch_cast([norm.normalized], out, scale, norm_weight=norm.weight)
    return operand(*out, scale)


def swiglu(gate_up: Tensor, forms: Forms, gelu: bool = False) -> tuple[Operand, Fp8]:
    height, width = size = gate_up.shape[0], gate_up.shape[1] // 2
    saved = Fp8(torch.empty_like(gate_up, dtype=E4M3), floats(gate_up, height, 1))
    codes, _, plain = allocate(gate_up, size, E4M3, forms, gate_up.dtype)
    out = Fp8(codes, torch.empty_like(saved.inverse_scale))
    rows, columns, warps = whole_rows(width, *TOKENS) if width <= WIDEST_TOKEN else SWIGLU_PIECE
    arguments = gate_up, *saved, *out, plain, gelu, -(-width // columns), *size, rows, columns
    kernels.swiglu.launch(-(-height // rows), *arguments, num_warps=warps)
    return Operand(out, None, plain), saved


def swiglu_backward(
    grad: Tensor,
    saved: Fp8,
    scale: Tensor,
    grad_forms: Forms,
    forms: Forms,
    weight: RowScales,
    gelu: bool = False,
) -> tuple[Operand, Operand]:
    grad_scale = measure(grad, E5M2, saved.inverse_scale)
    d_gate_up = *allocate(grad, saved.data.shape, E5M2, grad_forms, grad.dtype), grad_scale
    out = *allocate(grad, grad.shape, E4M3, forms, grad.dtype), scale
    arguments = grad, *saved, *d_gate_up, *weight, *out[1:], gelu
    by_tiles(kernels.swiglu_backward, SWIGLU_BACKWARD, grad.shape, *arguments)
    return operand(*d_gate_up), operand(*out)


def dropout(x: Tensor, count: int, share: float, seed: Tensor) -> Tensor:
    copies = x.new_empty((x.shape[0], count * x.shape[1]))
    by_tiles(kernels.dropout, DROPOUT, x.shape, x, copies, seed, int(share * 2**24), count, False)
    return copies


def dropout_backward(grad: Tensor, d_x: Tensor, share: float, seed: Tensor) -> None:
    settings = seed, int(share * 2**24), grad.shape[1] // d_x.shape[1], True
    by_tiles(kernels.dropout, DROPOUT, d_x.shape, d_x, grad, *settings)


def launch_rotate(
    qkv: Tensor, parts: list[Tensor], cos: Tensor, sin: Tensor, norms: Sequence[object], back: bool
) -> None:
    batch, time, heads, size = qkv.shape
    tables = cos.contiguous(), sin.contiguous(), cos.shape[0] * time
    rows, columns = 1 << (heads - 1).bit_length(), 1 << (size // 2 - 1).bit_length()
    counts = parts[0].shape[2], parts[1].shape[2], size // 2, cos.shape[2] // 2
    warps = 4 if norms is NO_NORMS else min(max(rows * columns // 512, 4), 16)
    arguments = qkv, *parts, *tables, *norms, *counts, back, rows, columns
    kernels.rotate.launch(batch * time, *arguments, num_warps=warps)


def rotate(
    qkv: Tensor,
    heads: list[int],
    cos: Tensor,
    sin: Tensor,
    weights: Sequence[Tensor] = (),
    eps: Sequence[float] = (),
) -> tuple[Tensor, ...]:
    batch, time, _, size = qkv.shape
    parts = [qkv.new_empty((batch, time, count, size)) for count in heads]
    if not weights:
        launch_rotate(qkv.contiguous(), parts, cos, sin, NO_NORMS, back=False)
        return tuple(parts)
    normed = batch, time, heads[0] + heads[1]
    saved = qkv.new_empty((*normed, size), dtype=E4M3), floats(qkv, *normed, 1)
    launch_rotate(qkv.contiguous(), parts, cos, sin, (*weights, *saved, *eps, None), back=False)
    return *parts, *saved


def rotate_backward(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *norms: Tensor
) -> tuple[Tensor, ...]:
    batch, time, heads, size = q.shape
    qkv = q.new_empty((batch, time, heads + 2 * k.shape[2], size))
    parts = [part.contiguous() for part in (q, k, v)]
    if not norms:
        launch_rotate(qkv, parts, cos, sin, NO_NORMS, back=True)
        return (qkv,)
    sums = floats(q, batch * time, 2, size)  # each token's share of the two weights' gradients
    launch_rotate(qkv, parts, cos, sin, (*norms, None, None, sums), back=True)
    return qkv, *sums.sum(0).unbind()


def cross_entropy(logits: Tensor, labels: Tensor, grad: Tensor | Fp8 | None) -> tuple[Tensor, ...]:
    height, width = logits.shape
    losses, excess = floats(logits, height), floats(logits, height)
    arguments = logits, labels, losses, *(grad if isinstance(grad, Fp8) else (grad, None)), excess
    kernels.cross_entropy.launch(height, *arguments, width, 32 * LOGIT_WARPS, num_warps=LOGIT_WARPS)
    return losses, excess

"""The operations of `emulated_ops`, on real FP8. Each allocates, and launches kernels."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from helpers.engines.fp8_ops import TRITON_DTYPES, matmul, norm_backward, whole_rows
from helpers.engines.fp8_tensors import DTYPES, Forms, Fp8, Norm, Operand, constant
from helpers.engines.launch import launch
from helpers.engines.llama import kernels

__all__ = ["matmul", "norm_backward"]  # the GPT's own

CHUNK = 4096  # tokens whose logits the loss holds at once
E4M3, E5M2 = DTYPES["e4m3"], DTYPES["e5m2"]
# Launch shapes, tuned on an H100.
CAST = {"ROWS": 128, "COLUMNS": 128, "num_warps": 8}
STREAM = {"ROWS": 16, "COLUMNS": 512, "num_warps": 4}
SWIGLU_BACKWARD = {"ROWS": 32, "COLUMNS": 128, "num_warps": 4}
TOKENS = {"elements": 4096, "num_warps": 4}
LOGITS = {"ROWS": 128, "COLUMNS": 64, "num_warps": 8}
LAST_SCALES: dict[tuple[int, torch.device], Tensor] = {}  # by a weight's address


def by_tiles(kernel: Any, shape: dict[str, int], size: Any, *args: Any) -> None:
    """Launch a program for each tile of a matrix of this size."""
    (height, width), rows, columns = size, shape["ROWS"], shape["COLUMNS"]
    count = -(-height // rows) * -(-width // columns)
    launch(kernel, count, *args, height, width, rows, columns, num_warps=shape["num_warps"])


def stacked(parts: list[Tensor]) -> tuple[Any, tuple[Any, ...]]:
    """The size of up to three matrices, each below the last, and how a kernel is given them."""
    if len(parts) == 1:
        return parts[0].shape, (parts[0].contiguous(), None, None, None, None)
    ends, absent = list(accumulate(part.shape[0] for part in parts)), [None] * (3 - len(parts))
    pointers = [part.contiguous() for part in parts] + absent
    return (ends[-1], parts[0].shape[1]), (*pointers, *ends[:-1], *absent)


def allocate(like: Tensor, size: Any, fp8: torch.dtype, forms: Forms, dtype: Any = None) -> Any:
    height, width = size
    padded = height + -height % 16  # the length of an FP8 matmul's sum
    return (
        like.new_empty((height, width), dtype=fp8) if forms.rows else None,
        like.new_empty((width, padded), dtype=fp8) if forms.columns else None,
        like.new_empty((height, width), dtype=dtype) if forms.plain and dtype else None,
    )


def operand(rows: Any, columns: Any, plain: Any, scale: Tensor) -> Operand:
    rows, columns = (None if data is None else Fp8(data, scale) for data in (rows, columns))
    return Operand(rows, columns, plain)


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def measure(size: Any, source: Any, dtype: torch.dtype, token_scale: Any = None) -> Tensor:
    scale = source[0].new_zeros((), dtype=torch.float32)
    by_tiles(kernels.measure, STREAM, size, *source, token_scale, scale, TRITON_DTYPES[dtype])
    return scale


def matmul_add(residual: Tensor, a: Fp8, b: Fp8) -> Tensor:
    """The matmul is not given the tokens' scales: the addition, due in any case, applies them."""
    dtype = torch.bfloat16 if residual.dtype == torch.bfloat16 else torch.float32
    product = matmul(Fp8(a.data, constant(1.0, residual.device)), b, dtype, fast_accum=True)
    out = torch.empty_like(residual)
    by_tiles(kernels.add_scaled, STREAM, out.shape, residual, product, a.inverse_scale, out)
    return out


def cast(parts: list[Tensor], fmt: str, forms: Forms, scale: Tensor | None = None) -> Operand:
    (size, source), dtype = stacked(parts), DTYPES[fmt]
    scale = measure(size, source, dtype) if scale is None else scale
    rows, columns, _ = out = allocate(parts[0], size, dtype, forms)
    if forms.rows or forms.columns:
        arguments = *source, None, *out, scale
        by_tiles(kernels.cast_stacked, CAST, size, *arguments, TRITON_DTYPES[dtype])
    return operand(rows, columns, source[0] if forms.plain else None, scale)


def cast_weights(parts: list[Tensor]) -> Fp8:
    """`cast` to E4M3, in one pass over the weights where it takes two.

    A weight's scale seldom changes, so this guesses that it is the last one, and measures while it
    casts. A second launch casts again if the guess was wrong, and otherwise ends at once.
    """
    (size, source), key = stacked(parts), (parts[0].data_ptr(), parts[0].device)
    guess = LAST_SCALES.get(key, constant(1.0, key[1]))
    out = Fp8(parts[0].new_empty(size, dtype=E4M3), parts[0].new_zeros((), dtype=torch.float32))
    for again in False, True:
        by_tiles(kernels.cast_on_a_guess, CAST, size, *source, *out, guess, again)
    LAST_SCALES[key] = out.inverse_scale
    return out


def transpose(codes: Tensor) -> Tensor:
    out: Any = cast([codes], "e4m3", Forms(columns=True), constant(1.0, codes.device))
    return out.columns.data


def cast_tokens(x: Tensor) -> Fp8:
    out = Fp8(torch.empty_like(x, dtype=E4M3), floats(x, x.shape[0], 1))
    by_tiles(kernels.cast_tokens, whole_rows(x.shape[1], TOKENS), x.shape, x, *out)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float, forms: Forms) -> tuple[Operand, Norm]:
    (rows, _, plain), scale = allocate(x, x.shape, E4M3, forms, x.dtype), floats(x)
    norm, width = Norm(torch.empty_like(rows), floats(x, x.shape[0], 1), weight, None), x.shape[1]
    arguments = x, weight, norm.normalized, norm.rstd, rows, plain, scale
    shape = whole_rows(width, TOKENS)
    by_tiles(kernels.rms_norm, shape, x.shape, *arguments, eps, width**0.5)
    return operand(rows, None, plain, scale), norm


def rebuild_rms_norm(norm: Norm, scale: Tensor, forms: Forms, dtype: torch.dtype) -> Operand:
    size, source = stacked([norm.normalized])
    rows, columns, plain = out = allocate(scale, size, E4M3, forms, dtype)
    if any(forms):
        arguments = *source, norm.weight, *out, scale
        by_tiles(kernels.cast_stacked, CAST, size, *arguments, TRITON_DTYPES[E4M3])
    return operand(rows, columns, plain, scale)


def swiglu(gate_up: Tensor, forms: Forms) -> tuple[Operand, Fp8]:
    height, width = size = gate_up.shape[0], gate_up.shape[1] // 2
    saved = Fp8(torch.empty_like(gate_up, dtype=E4M3), floats(gate_up, height, 1))
    rows, _, plain = allocate(gate_up, size, E4M3, forms, gate_up.dtype)
    out, shape = Fp8(rows, floats(gate_up, height, 1)), whole_rows(width, TOKENS)
    shape["num_warps"] = min(shape["ROWS"] * shape["COLUMNS"] // 512, 32)
    by_tiles(kernels.swiglu, shape, size, gate_up, *saved, *out, plain)
    return Operand(out, None, plain), saved


def swiglu_backward(
    grad: Tensor, saved: Fp8, scale: Tensor, grad_forms: Forms, forms: Forms
) -> tuple[Operand, Operand]:
    grad_scale = measure(*stacked([grad]), E5M2, saved.inverse_scale)
    d_gate_up = *allocate(grad, saved.data.shape, E5M2, grad_forms, grad.dtype), grad_scale
    out = *allocate(grad, grad.shape, E4M3, forms, grad.dtype), scale
    by_tiles(
        kernels.swiglu_backward, SWIGLU_BACKWARD, grad.shape, grad, *saved, *d_gate_up, *out[1:]
    )
    return operand(*d_gate_up), operand(*out)


def launch_rotate(qkv: Tensor, parts: list[Tensor], cos: Tensor, sin: Tensor, back: bool) -> None:
    batch, time, heads, size = qkv.shape
    tables = cos.contiguous(), sin.contiguous(), cos.shape[0] * time
    block = 1 << (heads - 1).bit_length(), 1 << (size // 2 - 1).bit_length()
    counts = parts[0].shape[2], parts[1].shape[2], size // 2
    launch(kernels.rotate, batch * time, qkv, *parts, *tables, *counts, back, *block)


def rotate(qkv: Tensor, heads: list[int], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    batch, time, _, size = qkv.shape
    parts = [qkv.new_empty((batch, time, count, size)) for count in heads]
    launch_rotate(qkv.contiguous(), parts, cos, sin, back=False)
    return tuple(parts)


def rotate_backward(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    batch, time, heads, size = q.shape
    qkv = q.new_empty((batch, time, heads + 2 * k.shape[2], size))
    launch_rotate(qkv, [part.contiguous() for part in (q, k, v)], cos, sin, back=True)
    return qkv


def cross_entropy(logits: Tensor, labels: Tensor, forms: Forms) -> tuple[Tensor, Operand]:
    """The plain gradient takes the logits' own place."""
    height, width = logits.shape
    log_sums, losses = floats(logits, height), floats(logits, height)
    launch(kernels.token_loss, height, logits, labels, log_sums, losses, width, 8192, num_warps=8)
    rows, columns, _ = allocate(logits, logits.shape, E5M2, forms)
    grad = rows, columns, logits if forms.plain else None, constant(2.0**-15, logits.device)
    if any(forms):
        by_tiles(kernels.logit_grad, LOGITS, logits.shape, logits, labels, log_sums, *grad)
    return losses.sum(), operand(*grad)

"""`Ops` in plain PyTorch. These functions define what the kernels must compute.

Every scale is taken from the tensors of this very call. So there is no state to prime, save or
share between ranks, and nothing is clipped. In forward, each token has a scale of its own, and so
has each row of a weight: see `dither`. So how a token is rounded does not depend on the rest of its
batch. An infinity makes the result NaN.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.engines.fp8_tensors import Forms, Fp8, Norm, Operand, RowScales
from helpers.numerics.formats import FORMATS, snap_
from helpers.numerics.scaling import amax, dither, dither_shift

CHUNK = 512
E5M2 = torch.float32  # as in `quantize`
SMALLEST_SCALE = 2.0**-100  # for a tensor of zeros


def power_of_two_scale(largest: Tensor, fmt: str) -> Tensor:
    """The smallest power of two that `largest` can be divided by to fit in the format."""
    needed = (largest.float() / FORMATS[fmt].max).clamp(min=SMALLEST_SCALE)
    mantissa, _ = torch.frexp(needed)  # from 0.5 to below 1
    return torch.where(mantissa == 0.5, needed, needed / mantissa)


def exact_scales(x: Tensor) -> Tensor:
    """Under these, each row's largest value is E4M3's largest, and so is not rounded at all."""
    return (x.abs().amax(1, keepdim=True).float() * (1 / 448)).clamp(min=SMALLEST_SCALE)


def quantize(x: Tensor, scale: Tensor, fmt: str = "e4m3") -> Fp8:
    """The values are FP8's, but they stay in an FP32 tensor, which any device can multiply."""
    return Fp8(snap_(x.float() * scale.reciprocal(), FORMATS[fmt]), scale)


def packed(values: Tensor) -> Tensor:
    """What is saved for backward really takes one byte. Apple's GPUs have no such dtype."""
    return values.to(torch.float16 if values.is_mps else torch.float8_e4m3fn)


def operand(x: Tensor, scale: Tensor, fmt: str, forms: Forms, dtype: torch.dtype) -> Operand:
    rows = quantize(x, scale, fmt) if forms.rows or forms.columns else None
    columns = Fp8(rows.data.T, scale) if rows and forms.columns else None
    return Operand(rows, columns, x.to(dtype) if forms.plain else None)


def gradient(
    x: Tensor, scale: Tensor, forms: Forms, dtype: torch.dtype, weight: RowScales
) -> Operand:
    """The gradient of a layer's output. Its rows carry the scales of that layer's weight."""
    rows = quantize(x * (weight.each.T * weight.largest.reciprocal()), scale, "e5m2")
    return operand(x, scale, "e5m2", forms._replace(rows=False), dtype)._replace(rows=rows)


def matmul(a: Fp8, b: Fp8, dtype: torch.dtype, fast_accum: bool = False) -> Tensor:
    """The sum is in FP32 here, with or without `fast_accum`."""
    with torch.autocast(a.data.device.type, enabled=False):
        product = a.data.float() @ b.data.float().T
    return (product * a.inverse_scale * b.inverse_scale.view(1, -1)).to(dtype)


def add_matmul(total: Tensor, a: Fp8, b: Fp8) -> None:
    total += matmul(a, b, torch.float32)


def cast(x: Tensor, forms: Forms, scale: Tensor | None = None) -> Operand:
    scale = power_of_two_scale(amax(x), "e4m3") if scale is None else scale
    return operand(x, scale, "e4m3", forms, x.dtype)


def cast_gradient(grad: Tensor, forms: Forms, weight: RowScales) -> Operand:
    return gradient(grad, power_of_two_scale(amax(grad), "e5m2"), forms, grad.dtype, weight)


def cast_weights(parts: list[Tensor], out: Fp8 | None = None) -> Fp8:
    weight = torch.cat(parts).float()
    scales = exact_scales(weight) * dither(weight, dither_shift(parts))
    values = transpose([weight], scales).T
    return Fp8(*map(Tensor.copy_, out, (values, scales))) if out else Fp8(values, scales)


def transpose(parts: list[Tensor], scales: Tensor | None, out: Tensor | None = None) -> Tensor:
    values = torch.cat(parts) if len(parts) > 1 else parts[0]
    if scales is not None:
        values = snap_(values * scales.reciprocal(), FORMATS["e4m3"])
    return values.T if out is None else out.copy_(values.T)


def cast_tokens(x: Tensor) -> Fp8:
    return quantize(x, exact_scales(x))


def normalize(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Norm]:
    """RMSNorm(x) in FP32, and what to save for backward."""
    rstd = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    normalized = x * rstd
    return normalized * weight, Norm(packed(snap_(normalized, FORMATS["e4m3"])), rstd, weight, None)


def rms_norm(x: Tensor, weight: Tensor, eps: float, forms: Forms) -> tuple[Operand, Norm]:
    normed, norm = normalize(x, weight, eps)
    return Operand(cast_tokens(normed), None, normed.to(x.dtype) if forms.plain else None), norm


def add_norm(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Norm]:
    normed, norm = normalize(x, weight, eps)
    return (residual + normed).to(residual.dtype), norm


def rebuild_rms_norm(norm: Norm, scale: Tensor, forms: Forms, dtype: torch.dtype) -> Operand:
    return operand(norm.normalized.float() * norm.weight, scale, "e4m3", forms, dtype)


def norm_backward(grad: Tensor, skip_grad: Tensor | None, norm: Norm) -> tuple[Tensor, ...]:
    normalized, weighted = norm.normalized.float(), grad.float() * norm.weight
    along = (weighted * normalized).mean(-1, keepdim=True)
    d_x = (weighted - normalized * along) * norm.rstd + (0 if skip_grad is None else skip_grad)
    return d_x.to(grad.dtype), (grad * normalized).sum(0)


def opening(gate: Tensor, gelu: bool) -> Tensor:
    """SiLU(gate) / gate, or the same for GELU, whose (1 + tanh(x)) / 2 is sigmoid(2 * x)."""
    return (gate * (1.5957691216 + 0.0713548163 * gate * gate) if gelu else gate).sigmoid()


def swiglu(gate_up: Tensor, forms: Forms, gelu: bool = False) -> tuple[Operand, Fp8]:
    gate, up = gate_up.float().chunk(2, dim=1)
    activated = (gate * opening(gate, gelu) if gelu else F.silu(gate)) * up
    saved = cast_tokens(gate_up)
    plain = activated.to(gate_up.dtype) if forms.plain else None
    return Operand(cast_tokens(activated), None, plain), saved._replace(data=packed(saved.data))


def swiglu_backward(
    grad: Tensor,
    saved: Fp8,
    scale: Tensor,
    grad_forms: Forms,
    forms: Forms,
    weight: RowScales,
    gelu: bool = False,
) -> tuple[Operand, Operand]:
    gate, up = (saved.data.float() * saved.inverse_scale).chunk(2, dim=1)
    sigmoid = opening(gate, gelu)
    inner_slope = 1.5957691216 + 0.2140644489 * gate * gate if gelu else 1
    slope = sigmoid * (1 + gate * (1 - sigmoid) * inner_slope)
    d_gate_up = torch.cat([grad * up * slope, grad * gate * sigmoid], dim=1)
    # A bound serves as well as the amax, since E5M2 has range to spare. Gate and up are at most
    # 448 times their scale, and the activation's slope is at most 1.13.
    grad_scale = power_of_two_scale(512 * amax(grad * saved.inverse_scale), "e5m2")
    return (
        gradient(d_gate_up, grad_scale, grad_forms, grad.dtype, weight),
        operand(gate * sigmoid * up, scale, "e4m3", forms, grad.dtype),
    )


def hashed(x: Tensor) -> Tensor:
    """32 bits that look random, from the lowest 32 of x."""
    x = x & 0xFFFF_FFFF
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B & 0xFFFF_FFFF
    return x ^ x >> 16


def masked(x: Tensor, share: float, seed: Tensor) -> Tensor:
    """The mask is a hash of the seed and of each value's place, so it never has to be saved."""
    rows, columns = (torch.arange(length, device=x.device) for length in x.shape)
    return x.where(hashed(hashed(rows + seed)[:, None] + columns) >> 8 >= int(share * 2**24), 0)


def dropout(x: Tensor, count: int, share: float, seed: Tensor) -> Tensor:
    return masked(x.repeat(1, count), share, seed)


def dropout_backward(grad: Tensor, d_x: Tensor, share: float, seed: Tensor) -> None:
    d_x.copy_(d_x + masked(grad.float(), share, seed).unflatten(1, (-1, d_x.shape[1])).sum(1))


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    cos, sin = cos[:, :, None, :half], sin[:, :, None, :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def rotate(
    qkv: Tensor,
    heads: list[int],
    cos: Tensor,
    sin: Tensor,
    weights: Sequence[Tensor] = (),
    eps: Sequence[float] = (),
) -> tuple[Tensor, ...]:
    q, k, v = qkv.split(heads, dim=2)
    saved = []
    if weights:
        (q, q_norm), (k, k_norm) = map(normalize, (q, k), weights, eps)
        normalized = torch.cat([q_norm.normalized.float(), k_norm.normalized.float()], dim=2)
        saved = [packed(normalized), torch.cat([q_norm.rstd, k_norm.rstd], dim=2)]
    return *(rotated(x, cos, sin).to(qkv.dtype) for x in (q, k)), v.clone(), *saved


def rotate_backward(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *norms: Tensor
) -> tuple[Tensor, ...]:
    grads, d_weights = [rotated(q, cos, -sin), rotated(k, cos, -sin)], []
    for index, weight in enumerate(norms[:2]):
        normalized, rstd = (x.split([q.shape[2], k.shape[2]], dim=2)[index] for x in norms[2:])
        grads[index], sums = norm_backward(grads[index], None, Norm(normalized, rstd, weight, None))
        d_weights.append(sums.sum((0, 1)))
    return torch.cat([*(grad.to(v.dtype) for grad in grads), v], dim=2), *d_weights


def cross_entropy(logits: Tensor, labels: Tensor, grad: Tensor | Fp8 | None) -> tuple[Tensor, ...]:
    log_p, counts = logits.float().log_softmax(1), (labels != -100)[:, None]
    losses = F.nll_loss(log_p, labels, reduction="none")
    exact = log_p.exp_().scatter_add_(1, labels.clamp(min=0)[:, None], -counts.float()).mul_(counts)
    if isinstance(grad, Fp8):
        values, scale = quantize(exact, grad.inverse_scale, "e5m2")
        grad.data.copy_(values)
        return losses, values.sum(1) * scale
    if grad is not None:
        grad.copy_(exact)
    return losses, torch.zeros_like(losses)

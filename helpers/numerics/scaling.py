"""Scales: how a tensor is moved into a small format's range, and back.

Every scheme and every layer follows one rule, forward and backward: a bad value stays visible.
A finite value that is too large is clipped, but an infinity or a NaN comes out as NaN. The values
that share its scale become NaN too, or are rounded as usual: they are never clipped because of it.
It does not enter an amax history. (`engines/te.py` says where TE's own layers do otherwise.)
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.numerics.formats import FORMATS, Format, grid_step, snap_

FP32 = FORMATS["fp32"]
FP8_BLOCK = 128


def amax(x: Tensor) -> Tensor:
    """The largest magnitude in `x`, found without making a copy of it."""
    if x.numel() == 0:
        return x.new_zeros(())
    return torch.maximum(x.amax(), -x.amin())


def scale_for(largest: Tensor, fmt: Format, margin: int = 0, old: Tensor | float = 1.0) -> Tensor:
    """The scale that moves `largest` to the top of `fmt`; `old` where it is 0 or not finite."""
    # A number divided by a tensor is computed through a reciprocal, one bit off TE's result.
    scale = (torch.full_like(largest, fmt.max / 2**margin) / largest).clamp(max=FP32.max)
    return torch.where((largest > 0) & largest.isfinite(), scale, old)


def nan_if_bad(scale: Tensor, largest: Tensor) -> Tensor:
    """A NaN scale where the amax is not finite. It makes NaN of every value that it scales."""
    return torch.where(largest.isfinite(), scale, torch.nan)


def current_scale(largest: Tensor, fmt: Format) -> Tensor:
    """The scale for the very values that `largest` is the amax of."""
    return nan_if_bad(scale_for(largest, fmt), largest)


def snap_randomly_(x: Tensor, fmt: Format) -> Tensor:
    """Stochastic rounding: the nearer neighbour is likelier, so the mean is right. Spoils `x`."""
    step = grid_step(x.clamp_(-fmt.max, fmt.max), fmt)
    below = x.div_(step).floor()
    return below.add_(torch.rand_like(x) < x.sub_(below)).mul_(step)


def quantize_dequantize(x: Tensor, scale: Tensor, fmt: Format, stochastic: bool = False) -> Tensor:
    """Scale, round, scale back: the FP32 values that the quantized tensor stands for."""
    return (snap_randomly_ if stochastic else snap_)(x * scale, fmt).div_(scale)


class DelayedScale(NamedTuple):
    """One tensor's delayed-scaling state, or several side by side, in TE's layout.

    `history[0]` collects the amax of the step under way; finished steps follow, newest last.
    Both fields are live views: writing to them changes the layer.
    """

    scale: Tensor
    history: Tensor

    def update(self, fmt: Format, margin: int) -> None:
        """End a step: choose the next scale, and forget the oldest amax.

        As in TE, a tensor that was all zeros, or was not used, keeps its scale and its history.
        """
        seen = self.history[0] != 0
        largest = self.history.nan_to_num(nan=0.0, posinf=torch.inf).amax(0)
        self.scale.copy_(scale_for(largest * seen, fmt, margin, old=self.scale))
        self.history.copy_(torch.where(seen, self.history.roll(-1, 0), self.history))
        self.history[0].zero_()


def per_block(x: Tensor, shape: tuple[int, int], apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Cut `x`, seen as a matrix, into blocks; `apply` gets them as [down, rows, across, columns].

    Zeros fill blocks that overhang the edge: they change no amax.
    """
    if x.numel() == 0:
        return x.clone()
    matrix = x.reshape(-1, x.shape[-1] if x.dim() else 1)
    height, width = matrix.shape
    rows, columns = shape
    if height % rows or width % columns:
        matrix = F.pad(matrix, (0, -width % columns, 0, -height % rows))
    blocks = matrix.reshape(len(matrix) // rows, rows, -1, columns)
    return apply(blocks).reshape(matrix.shape)[:height, :width].reshape(x.shape)


def block_amax(blocks: Tensor) -> Tensor:
    return blocks.abs().amax((1, 3), keepdim=True)


def quantize_fp8_blocks(
    x: Tensor, fmt: Format, shape: tuple[int, int], power_of_two: bool
) -> Tensor:
    """One scale per block, so that an outlier coarsens only its own neighbours."""

    def quantize(blocks: Tensor) -> Tensor:
        largest = block_amax(blocks)
        scale = scale_for(largest, fmt)
        if power_of_two:
            scale = grid_step(scale, FP32) / FP32.epsilon
        return quantize_dequantize(blocks, nan_if_bad(scale, largest), fmt)

    return per_block(x, shape, quantize)


def dither(weight: Tensor, shift: int) -> Tensor:
    """A factor from 1 to 2 for each row's scale. It changes whenever the row has been updated.

    Under a scale that stays put, a weight's rounding error stays put too. The master weights then
    learn to cancel that error, and are wrong once it is gone. Worse, released weights lie on a
    grid. Some start on ties, where the least update moves them a whole step, and others on FP8
    values, where it does not show. With new factors in each step, the errors average out.

    The factor is a hash of the row's bits, so there is no random state, and equal weights always
    round alike. It is 1 for a row of BF16 values that do not train: see `dither_shift`.
    """
    checksum = weight.detach().float().view(torch.int32).sum(1, keepdim=True, dtype=torch.int32)
    hashed = (checksum >> shift) * 40503 & 0xFFFF  # 40503 is 2**16 over the golden ratio
    return (hashed + 2**16).float() / 2**16


def dither_shift(weights: list[Tensor]) -> int:
    """The lowest of the 16 bits of FP32 that `dither` reads: those that an update changes."""
    return 13 if any(w.requires_grad and w.element_size() == 2 for w in weights) else 0

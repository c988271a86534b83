"""Round weights without taking away what a fine-tune added to them.

Nearest rounding has the least error, and keeps a small update if the weights lie anywhere between
the format's values: a few cross a border, and move a whole step. Weights that started on those
values are all rounded back to them. Such a tensor is rounded stochastically, which has no bias.
"""

import math
import zlib

import torch
from torch import Tensor

from helpers.numerics.formats import FORMATS, Format, grid_step
from helpers.numerics.scaling import snap_randomly_
from helpers.randomness import private_random_state

E4M3 = FORMATS["e4m3"]
HALVES = {torch.bfloat16: FORMATS["bf16"], torch.float16: FORMATS["fp16"]}
# In a row that was in E4M3 before, the largest weight had one of these codes, times a power of two.
TOP_CODES = (448, 416, 384, 352, 320, 288, 256, 240)


def clustering(x: Tensor, fmt: Format, counted: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, c: 1 on the format's values, and 0 if spread evenly. And its standard error.

    Nearest rounding keeps about 1 - 2c of a small update.
    """
    steps = x / grid_step(x, fmt)
    counted = counted & (steps.abs() > 0.5)  # zeros lie on every grid
    count = counted.sum(-1).clamp(min=1)
    return steps.mul_(math.tau).cos_().mul_(counted).sum(-1) / count, (2 * count).rsqrt()


def is_clear(c: Tensor, error: Tensor) -> bool:
    """Whether the rows' mean is beyond chance, and would cost over a twentieth of an update."""
    return bool(c.mean() > 0.025 + 5 * error.norm() / error.numel())


def round_randomly(x: Tensor, fmt: Format) -> Tensor:
    """The values seed the draws: tied tensors stay equal, and other tensors' errors independent."""
    on_cpu = x.to("cpu", memory_format=torch.contiguous_format, copy=True)
    with private_random_state("cpu"):
        torch.default_generator.manual_seed(zlib.crc32(on_cpu.numpy().data))
        return snap_randomly_(on_cpu, fmt).to(x.device)


def some_rows(x: Tensor) -> Tensor:
    return x[:: max(1, len(x) // 128)]


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in `dtype`. FP32 masters of a 16-bit model started on that format's values."""
    if dtype in HALVES and values.dtype == torch.float32:
        sample = some_rows(torch.atleast_2d(values))
        if is_clear(*clustering(sample, HALVES[dtype], sample != 0)):
            values = round_randomly(values, HALVES[dtype])
    return values.to(dtype, copy=True)


def grid_fits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`clustering` on each grid that a row may have started on, as [TOP_CODES, rows]."""
    x = weight.abs()
    x /= x.amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    c, error = zip(*(clustering(x * top, E4M3, x < 1) for top in TOP_CODES), strict=True)
    return torch.stack(c), error[0]


def fp8_rows(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An FP32 matrix's codes and scales. `scale` gives each row's largest weight the code 448."""
    c, error = grid_fits(some_rows(weight))
    # The best of eight fits is about 1.5 standard errors by chance. And the errors of rows on
    # other grids partly cancel, so they bias an update only where the fit is close.
    if clustered := is_clear(c[0], error) or is_clear(c.amax(0) - 1.5 * error - 0.2, error):
        # Going back to a row's own grid leaves most of its codes as they were.
        scale = scale * E4M3.max / scale.new_tensor(TOP_CODES)[grid_fits(weight)[0].argmax(0), None]
    # The loader holds the scale in `dtype`, so the weight is divided by that very number.
    scale = scale.to(dtype).clamp(min=torch.finfo(dtype).tiny)
    x = (weight / scale).clamp_(-E4M3.max, E4M3.max)
    codes = x.to(torch.float8_e4m3fn)
    # An untrained matrix is off its grid only by a few roundings to BF16: it has no update to keep.
    if clustered and not torch.allclose(codes.float(), x, rtol=2**-6):
        codes = round_randomly(x, E4M3).to(codes.dtype)
    return codes, scale

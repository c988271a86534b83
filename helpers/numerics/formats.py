"""Floating-point formats, and rounding to their grids with ordinary FP32 arithmetic."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

from helpers.errors import SettingError, one_of


@dataclass(frozen=True)
class Format:
    """One sign bit, then `exponent_bits`, then `mantissa_bits`."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    # "ieee" gives the whole top exponent to infinity and NaN. Small formats cannot spare it:
    # "nan" gives up only the all-ones code, and "none" gives up nothing.
    specials: Literal["ieee", "nan", "none"] = "ieee"

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def max_exponent(self) -> int:
        return self.bias + (self.specials != "ieee")

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next value."""
        return 2.0**-self.mantissa_bits

    @property
    def max(self) -> float:
        steps_below_two = 2 if self.specials == "nan" else 1
        return (2 - steps_below_two * self.epsilon) * 2.0**self.max_exponent

    @property
    def min_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def min_subnormal(self) -> float:
        return self.min_normal * self.epsilon

    def decode(self, code: int) -> float:
        """The value of a bit pattern."""
        if not isinstance(code, Integral) or not 0 <= code < 2**self.bits:
            raise SettingError(f"{self.name} has no code {code}. Give 0 to {2**self.bits - 1}.")
        sign, rest = divmod(code, 2 ** (self.bits - 1))
        exponent, mantissa = divmod(rest, 2**self.mantissa_bits)
        if exponent == 0:
            value = mantissa * self.min_subnormal
        else:
            value = (1 + mantissa * self.epsilon) * 2.0 ** (exponent - self.bias)
        if value > self.max:
            value = math.inf if self.specials == "ieee" and mantissa == 0 else math.nan
        return -value if sign else value

    def encode(self, value: float) -> int:
        """The bit pattern of the nearest finite value."""
        if math.isnan(value):
            raise SettingError("NaN has no single code. Give a number.")
        size = abs(round_to(torch.tensor(value, dtype=torch.float64), self.name).item())
        exponent = math.frexp(max(size, self.min_normal))[1] - 1
        steps = int(size / 2.0**exponent / self.epsilon)  # includes a normal number's leading 1
        sign = math.copysign(1, value) < 0
        return (
            (sign << (self.bits - 1)) + ((exponent + self.bias - 1) << self.mantissa_bits) + steps
        )


FORMATS = {
    fmt.name: fmt
    for fmt in [
        Format("fp32", 8, 23),
        Format("tf32", 8, 10),
        Format("bf16", 8, 7),
        Format("fp16", 5, 10),
        Format("e4m3", 4, 3, specials="nan"),
        Format("e5m2", 5, 2),
        Format("e2m1", 2, 1, specials="none"),
    ]
}


def get_format(name: str) -> Format:
    return FORMATS[one_of("format", name, FORMATS)]


def real_tensor(x: object) -> Tensor:
    """`x` as a tensor. Python's numbers keep all their 64 bits."""
    try:
        tensor = x if isinstance(x, Tensor) else torch.as_tensor(x, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        tensor = None
    if tensor is None or tensor.is_complex():
        raise SettingError(f"Cannot round this {type(x).__name__}. Give a tensor of real numbers.")
    return tensor


def grid_step(x: Tensor, fmt: Format) -> Tensor:
    """The gap between the two values of `fmt` on either side of each FP32 or FP64 element."""
    # Keeping only the exponent bits leaves the power of two just below |x|.
    if x.dtype == torch.float64:
        power = (x.view(torch.int64) & 0x7FF0_0000_0000_0000).view(torch.float64)
    else:
        power = (x.view(torch.int32) & 0x7F80_0000).view(torch.float32)
    step = power.clamp_(fmt.min_normal, 2.0**fmt.max_exponent).mul_(fmt.epsilon)
    # BF16's gap at zero is an FP32 subnormal. Apple's GPUs flush those, and 0 / 0 would be NaN.
    tiny = torch.finfo(step.dtype).tiny
    return step.masked_fill_(step == 0, tiny) if fmt.min_subnormal < tiny else step


def snap_(x: Tensor, fmt: Format) -> Tensor:
    """Saturate and round in place. On a CPU this is far quicker than torch's own float8 cast."""
    step = grid_step(x.clamp_(-fmt.max, fmt.max), fmt)
    return x.div_(step).round_().mul_(step)


def round_to(x: Tensor | float, fmt: str, *, saturate: bool = True) -> Tensor:
    """Round to the nearest value of a format, ties to even, and return it as FP32.

    Values beyond the format's range become its largest value. With `saturate=False` they become
    what the format has for them: infinity, or NaN in E4M3 (E2M1 has neither, and still saturates).
    NaN stays NaN. The result carries no gradient.
    """
    target = get_format(fmt)
    x = real_tensor(x)
    # FP64 is rounded directly: passing through FP32 first could turn a near-tie into a tie.
    x = x.detach().to(torch.float64 if x.dtype == torch.float64 else torch.float32, copy=True)
    if saturate or target.specials == "none":
        return snap_(x, target).float()
    step = grid_step(x, target)
    x.div_(step).round_().mul_(step)
    overflow = math.inf if target.specials == "ieee" else math.nan
    return torch.where(x.abs() > target.max, x * overflow, x).float()

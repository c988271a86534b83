"""How fast one large matmul runs in each format, and how well FP8 tensor cores add up."""

from collections.abc import Callable

import torch
from torch import Tensor

from helpers.analysis.measure import relative_error, time_ms
from helpers.hardware.capabilities import BF16_CAPABILITY, FP8_CAPABILITY, FP16_CAPABILITY
from helpers.hardware.machine import Machine, detect

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
}
TENSOR_CORES_SINCE = {"tf32": BF16_CAPABILITY, "fp16": FP16_CAPABILITY}
TENSOR_CORES_SINCE |= {"bf16": BF16_CAPABILITY, "fp8": FP8_CAPABILITY}
BURST = 4  # matmuls per timing, so that launches overlap with the work


def native_formats(machine: Machine) -> list[str]:
    """FP32, and what has tensor cores. Software 16-bit matmuls can take minutes."""
    return ["fp32", *(n for n, since in TENSOR_CORES_SINCE.items() if machine.at_least(since))]


def fp8_matmul(a: Tensor, b: Tensor, dtype: torch.dtype, fast_accum: bool) -> Callable[[], Tensor]:
    one = torch.ones((), device=a.device)
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=dtype, use_fast_accum=fast_accum)


def tflops(name: str, a: Tensor, b: Tensor) -> float:
    a, b = a.to(DTYPES[name]), b.to(DTYPES[name])
    matmul = fp8_matmul(a, b, torch.bfloat16, False) if name == "fp8" else lambda: a @ b.T

    def burst() -> None:
        for _ in range(BURST):
            matmul()

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
    try:
        return BURST * 2 * len(a) ** 3 / time_ms(burst, repeats=7) / 1e9
    finally:
        torch.set_float32_matmul_precision(before)


def accumulation(terms: int, device: str) -> dict[str, float]:
    """The error of the sums alone: the reference multiplies the same E4M3 values in FP64."""
    values = torch.rand(2, 256, terms, generator=torch.Generator().manual_seed(0))
    a, b = values.to(device).to(DTYPES["fp8"])
    exact = a.float().double() @ b.float().double().T
    errors = {
        name: relative_error(fp8_matmul(a, b, torch.float32, fast_accum)(), exact)
        for name, fast_accum in [("fast", True), ("promoted", False)]
    }
    return {"terms": terms, **errors}


def measure() -> dict[str, object]:
    """Runs on any machine, in the formats that it has hardware for."""
    machine = detect()
    size = 8192 if machine.has_fp8 else 1024 if machine.device == "cpu" else 2048
    # Random values, because a GPU multiplies zeros with less power, and so at a higher clock.
    generator = torch.Generator(machine.device).manual_seed(0)
    a, b = torch.randn(2, size, size, device=machine.device, generator=generator)
    lengths = [256, 1024, 4096, 16384] if machine.has_fp8 else []
    return {
        "size": size,
        "tflops": {name: tflops(name, a, b) for name in native_formats(machine)},
        "accumulation": [accumulation(terms, machine.device) for terms in lengths],
    }

"""One linear layer's time from decode shapes to prefill shapes, and the memory's bandwidth."""

import torch
from torch import Tensor

from helpers.analysis.measure import time_ms
from helpers.experiments.throughput import DTYPES, fp8_matmul
from helpers.hardware.machine import detect

# A served model reads each weight once per token, from main memory. One matrix used over and over
# would be read partly from the L2 cache (50 MB on an H100), so several take turns.
COPIES = 4


def layer_us(name: str, x: Tensor, weights: Tensor) -> float:
    """Microseconds for `x @ weight.T`, with both operands already in the format."""
    x, weights = x.to(DTYPES[name]), weights.to(DTYPES[name])
    matmuls = [
        fp8_matmul(x, weight, torch.bfloat16, fast_accum=False)
        if name == "fp8"
        else lambda weight=weight: x @ weight.T
        for weight in weights
    ]
    # Short matmuls are repeated until the wait for the GPU is a small part of each timing.
    matmuls *= max(1, min(16, 4096 // len(x))) if x.is_cuda else 1

    def burst() -> None:
        for matmul in matmuls:
            matmul()

    return 1000 * time_ms(burst, repeats=5, graph=x.is_cuda) / len(matmuls)


def copy_gb_per_s(weights: Tensor) -> float:
    """A copy reads every byte and writes it again, and both count."""
    target = torch.empty_like(weights)

    def burst() -> None:
        for _ in range(COPIES):
            target.copy_(weights)

    return COPIES * 2 * weights.nbytes / time_ms(burst, repeats=5) / 1e6


def measure() -> dict[str, object]:
    """BF16 and FP8 at a 70B model's width. Without FP8 tensor cores, a small layer in FP32."""
    machine = detect()
    names, width, doublings = (["bf16", "fp8"], 8192, 14) if machine.has_fp8 else (["fp32"], 256, 8)
    # Random values, because a GPU multiplies zeros with less power, and so at a higher clock.
    generator = torch.Generator(machine.device).manual_seed(0)
    weights = torch.randn(COPIES, width, width, device=machine.device, generator=generator)
    x = torch.randn(2 ** (doublings - 1), width, device=machine.device, generator=generator)
    return {
        "width": width,
        "copy_gb_per_s": copy_gb_per_s(weights),
        "rows": [
            {"precision": name, "tokens": tokens, "us": layer_us(name, x[:tokens], weights)}
            for tokens in (2**power for power in range(doublings))
            for name in names
        ],
    }

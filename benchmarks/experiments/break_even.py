"""From what width does an FP8 matmul pay for its casts? One MLP layer, forward and backward."""

from typing import Any

import torch

from helpers.analysis.measure import time_ms

TOKENS = 16384
WIDTHS = (128, 256, 384, 512, 768, 1024, 2048, 4096)
CALLS = 4  # per replay, so that the launch of the graph itself weighs little


def times_at(width: int) -> dict[str, float]:
    from helpers.engines import fp8_ops as ops

    x, weight, grad = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in [(TOKENS, width), (4 * width, width), (TOKENS, 4 * width)]
    )
    forward = ops.Slot(torch.float8_e4m3fn, x.new_ones(()).float(), x.new_zeros(()).float())
    backward = forward._replace(dtype=torch.float8_e5m2)

    def casts() -> list[tuple[ops.Fp8, ops.Fp8]]:
        rows, columns = ops.cast_and_transpose([grad], backward)
        return [
            (ops.cast(x, forward), ops.cast(weight, forward)),
            (rows, ops.rebuild(weight, forward)),
            (columns, ops.rebuild(x, forward)),
        ]

    operands = casts()

    def fp8_matmuls() -> list[torch.Tensor]:
        return [ops.matmul(a, b, x.dtype, fast_accum=i == 0) for i, (a, b) in enumerate(operands)]

    def bf16_matmuls() -> list[torch.Tensor]:
        return [x @ weight.T, grad @ weight, grad.T @ x]

    def timed(work: Any) -> float:
        return round(time_ms(lambda: [len(work()) for _ in range(CALLS)], 7, graph=True) / CALLS, 4)

    return {"bf16_ms": timed(bf16_matmuls), "fp8_ms": timed(fp8_matmuls), "casts_ms": timed(casts)}


def measure() -> dict[str, Any]:
    return {"tokens": TOKENS, "rows": [{"width": width, **times_at(width)} for width in WIDTHS]}

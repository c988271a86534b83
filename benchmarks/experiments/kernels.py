"""Which kernels a BF16 and an FP8 matmul launch, and how far each result is from the exact one."""

from collections.abc import Callable
from typing import Any

import torch

from helpers.analysis.measure import kernels, relative_error


def measure() -> dict[str, Any]:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling

    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(2, 1024, 1024, generator=generator)
    exact = x.double() @ w.double().T
    x, w = x.cuda(), w.cuda()

    def witness(work: Callable[[], torch.Tensor]) -> dict[str, Any]:
        return {"kernels": kernels(work), "error": relative_error(work(), exact)}

    x16, w16 = x.bfloat16(), w.bfloat16()
    x8, w8 = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")

    def forward(layer_class: Any, fp8: bool) -> dict[str, Any]:
        layer = layer_class(1024, 1024, bias=False, device="cuda").bfloat16()
        with torch.no_grad():
            layer.weight.copy_(w)

        def work() -> torch.Tensor:
            with te.autocast(enabled=fp8, recipe=DelayedScaling()):
                return layer(x16)

        return witness(work)

    return {
        "BF16 matmul": witness(lambda: x16 @ w16.T),
        "FP8 matmul": witness(
            lambda: torch._scaled_mm(x8, w8.T, one, one, out_dtype=torch.bfloat16)
        ),
        "nn.Linear, FP8 on": forward(torch.nn.Linear, fp8=True),
        "te.Linear, FP8 off": forward(te.Linear, fp8=False),
        "te.Linear, FP8 on": forward(te.Linear, fp8=True),
    }

"""The test bench of notebook 4: a block's errors, kernels, saved tensors and time."""

import copy
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from helpers.analysis.measure import kernel_times, saved_tensors, time_ms

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def weights_of(block: nn.Module) -> list[nn.Parameter]:
    """Every step lists its weights in the same order. TE may add empty ones for absent biases."""
    return [weight for weight in block.parameters() if weight.numel()]


def error(values: list[Tensor], references: list[Tensor]) -> float:
    """The relative error of several tensors taken as one, computed where they are."""
    pairs = zip(values, references, strict=True)
    off = torch.stack([(value.float() - reference).norm() for value, reference in pairs]).norm()
    return (off / torch.stack([reference.norm() for reference in references]).norm()).item()


class Bench:
    """Gives blocks the same weights and input, and holds each against the FP32 PyTorch block."""

    def __init__(self, reference: nn.Module, x: Tensor) -> None:
        self.x, self.grad = x, torch.randn_like(x)
        # Rounded first, so that an error comes from the arithmetic and not from the weights.
        exact = copy.deepcopy(reference).to(x.device, x.dtype).float()
        self.weights = [weight.detach().to(x.dtype) for weight in weights_of(exact)]
        output = exact(x.float())
        self.grads = list(torch.autograd.grad(output, weights_of(exact), self.grad.float()))
        self.output = output.detach()

    def build(self, make: Callable[..., nn.Module], *args: object) -> nn.Module:
        """`make(*args)` on the input's device and in its dtype, with the reference's weights."""
        with torch.device(self.x.device):
            block = make(*args).to(self.x.dtype)
        with torch.no_grad():
            for weight, source in zip(weights_of(block), self.weights, strict=True):
                weight.copy_(source.view(weight.shape))
        return block

    def measure(
        self,
        step: str,
        block: nn.Module,
        fp8: Callable[[], AbstractContextManager[object]] | None = None,
    ) -> dict[str, object]:
        """Errors, kernels, saved tensors and time of one forward and backward pass."""
        x, weights = self.x.detach().requires_grad_(), weights_of(block)

        def forward() -> Tensor:
            with (fp8 or nullcontext)():
                return block(x)

        def both() -> tuple[Tensor, list[Tensor]]:
            output = forward()
            return output.detach(), list(torch.autograd.grad(output, [x, *weights], self.grad)[1:])

        # The timed passes come first: they also settle the delayed scales.
        # The speed of a busy GPU wanders, so it needs many repeats.
        graph_ms = time_ms(both, repeats=40, graph=True) if x.is_cuda else None
        eager_ms = time_ms(both, repeats=20 if x.is_cuda else 3)
        output, grads = both()
        kernels = quickest([launches(both) for _ in range(3)])
        saved = saved_tensors(forward, ignore=weights)
        weight_shapes = [sorted(weight.shape) for weight in weights]
        return {
            "step": step,
            "precision": "fp8" if fp8 else PRECISIONS[x.dtype],
            "output_error": error([output], [self.output]),
            "gradient_error": error(grads, self.grads),
            "eager_ms": eager_ms,
            "graph_ms": graph_ms,
            "forward_kernels": len(launches(forward)),
            "kernels": kernels,
            "saved": [
                {
                    "shape": list(tensor.shape),
                    "dtype": str(tensor.dtype).removeprefix("torch."),
                    "bytes": tensor.bytes,
                    "weight": sorted(tensor.shape) in weight_shapes,
                }
                for tensor in saved
            ],
        }


def launches(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Kernel names, without C++ namespaces, and their microseconds."""
    namespaces = re.compile(r"^void |\(anonymous namespace\)::|\w+::")
    return [
        (namespaces.sub("", name)[:200], round(microseconds, 1))
        for name, microseconds in kernel_times(work)
        if not name.startswith(("Memcpy", "Memset"))
    ]


def quickest(passes: list[list[tuple[str, float]]]) -> list[tuple[str, float]]:
    """Each kernel's best time over several passes: in any one, a few are held up."""
    whole = [kernels for kernels in passes if len(kernels) == max(map(len, passes))]
    return [min(same, key=lambda kernel: kernel[1]) for same in zip(*whole, strict=True)]

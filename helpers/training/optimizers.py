"""AdamW on FP32 master weights, set up so that a CUDA graph can replay it."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from helpers.errors import UnavailableError, one_of

OPTIMIZERS = ("adamw", "adamw-8bit")
BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.1


def make_optimizer(model: nn.Module, kind: str, lr: float) -> torch.optim.Optimizer:
    """ "adamw" keeps 8 bytes of state per weight; "adamw-8bit", from torchao, about 2."""
    one_of("optimizer", kind, OPTIMIZERS)
    weights = list(model.parameters())
    device = weights[0].device
    groups: list[dict[str, object]] = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0.0},
    ]
    on_gpu = device.type == "cuda"
    if kind == "adamw":
        rate = torch.tensor(lr, device=device) if on_gpu else lr
        fused = device.type != "mps"  # there it ignores GradScaler: pytorch/pytorch#186360
        return torch.optim.AdamW(groups, rate, BETAS, fused=fused, capturable=on_gpu)
    if not on_gpu:
        raise UnavailableError(
            "The 8-bit optimizer needs a CUDA GPU. Use optimizer='adamw' (--optimizer adamw)."
        )
    try:
        from helpers.training.eight_bit import EightBitAdamW
    except ImportError as error:
        raise UnavailableError(
            f"The 8-bit optimizer needs torchao ({error}). Run: pip install torchao"
        ) from None
    return EightBitAdamW(groups, lr, BETAS)


class StoredMoment(Protocol):
    """The two methods that torchao's AdamW calls on a moment. A tensor has them too."""

    def float(self) -> Tensor: ...
    def copy_(self, values: Tensor, /) -> object: ...


def adamw_update(
    weight: Tensor,
    grad: Tensor,
    step: Tensor,
    moments: tuple[StoredMoment, StoredMoment],
    settings: Sequence[Tensor | float],
) -> None:
    """torchao's update of one weight, in place. `settings` are lr, both betas, decay and eps."""
    from torchao.optim.adam import single_param_adam  # private, and slow to import

    single_param_adam(weight, grad, step, *moments, None, *settings, True, False)


def compile_for_each_shape(update: Callable[..., None]) -> Callable[..., None]:
    """A model may have more shapes of weight than Dynamo's usual limit. Each call lifts it."""
    compiled = torch.compile(update, fullgraph=True, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)


def lower_the_rate(lr: float) -> str:
    return f"Lower the learning rate from {lr:g} with size=get_size(size, lr=...) (--lr)"


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Linear warm-up over the first 5% of the steps, then a cosine down to a tenth of the peak."""
    warm_up = max(steps // 20, 1)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    progress = (step - warm_up) / (steps - warm_up)
    return peak * (0.55 + 0.45 * math.cos(math.pi * progress))

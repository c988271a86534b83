"""AdamW on FP32 master weights, set up so that a CUDA graph can replay it."""

import math
from typing import Any

import torch
from torch import nn

from helpers.errors import UnavailableError, one_of

OPTIMIZERS = ("adamw", "adamw-8bit")
BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.1


def make_optimizer(model: nn.Module, kind: str, lr: float) -> torch.optim.Optimizer:
    """ "adamw" keeps 8 bytes of state per weight; "adamw-8bit", from torchao, about 2."""
    one_of("optimizer", kind, OPTIMIZERS)
    weights = list(model.parameters())
    device = weights[0].device
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0.0},
    ]
    on_gpu = device.type == "cuda"
    if kind == "adamw":
        rate = torch.tensor(lr, device=device) if on_gpu else lr
        fused = device.type != "mps"  # there it ignores GradScaler: pytorch/pytorch#186360
        return torch.optim.AdamW(groups, rate, BETAS, fused=fused, capturable=on_gpu)
    if not on_gpu:
        raise UnavailableError("The 8-bit optimizer needs a CUDA GPU. Use optimizer='adamw'.")
    return eight_bit_adamw(groups, lr, device)


def eight_bit_adamw(
    groups: list[dict[str, Any]], lr: float, device: torch.device
) -> torch.optim.Optimizer:
    try:
        from helpers.training.eight_bit import EightBitAdamW
    except ImportError as error:
        raise UnavailableError(
            f"The 8-bit optimizer needs torchao ({error}). Run: pip install torchao"
        ) from None
    return EightBitAdamW(groups, lr, BETAS)


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Linear warm-up over the first 5% of the steps, then a cosine down to a tenth of the peak."""
    warm_up = max(steps // 20, 1)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    progress = (step - warm_up) / (steps - warm_up)
    return peak * (0.55 + 0.45 * math.cos(math.pi * progress))

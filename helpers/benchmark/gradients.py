"""The check that a case is not fast because it is wrong: its first gradients against FP32's.

Each case has a process of its own, so they are compared on a sample of every weight's gradient.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

Samples = dict[str, list[float]]
SAMPLED = 1024  # values of each gradient
# A gradient that is lost has an error of 1. docs/results.md shows what FP8's rounding adds up to.
MOST_ERROR = 0.5


@contextmanager
def sampling(model: nn.Module) -> Iterator[Samples]:
    """For each weight, some values of its gradient, summed over the backward passes inside.

    A weight that stacks several of the plain model's names them in `stacks`, with their heights.
    """
    sums: dict[str, Tensor] = {}

    def note(heights: dict[str, int], gradient: Tensor) -> None:
        for name, part in zip(heights, gradient.split(list(heights.values())), strict=True):
            places = np.random.default_rng(0).integers(part.numel(), size=SAMPLED)
            values = part.take(torch.from_numpy(places).to(part.device))
            sums[name] = sums.get(name, 0) + values.float()

    samples: Samples = {}
    with ExitStack() as hooks:
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                heights = getattr(weight, "stacks", {name: len(weight)})
                hooks.enter_context(weight.register_hook(partial(note, heights)))
        yield samples
    samples |= {name: values.tolist() for name, values in sums.items()}


def largest_error(found: Samples, exact: Samples) -> float:
    """The relative error of the worst gradient. Those that should be zero have no such error."""
    errors = [
        np.linalg.norm(np.subtract(found.get(name, 0), values)) / np.linalg.norm(values)
        for name, values in exact.items()
        if any(values)
    ]
    return float(np.max(errors))

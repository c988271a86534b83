"""Delayed scaling's first pass, which measures the scales that it needs.

A scale starts at 1, which rounds small gradients to zero. The right scale depends on the caller's
loss, which may be divided among micro-batches, or summed. So it is measured during backward, from
the gradient that really arrives.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from helpers.engines.derivatives import refuse_second_derivative
from helpers.randomness import private_random_state

# One is not enough: a layer learns its gradient's size only once the layer after it lets one by.
PASSES = 4
Gradients = tuple[Tensor, ...]


def primed_pass(forward: Callable[[], Tensor], weights: Sequence[Tensor]) -> Tensor:
    """`forward()`, with its scales measured first. Only one gradient reaches each weight."""
    device = weights[0].device
    generator = torch if device.type == "cpu" else getattr(torch, device.type)
    random_state = generator.get_rng_state()

    def rehearse(grad: Tensor) -> Gradients:
        """Both passes, with the real pass's dropout, and unseen by the caller's gradient hooks."""
        with (
            private_random_state(device),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
            ExitStack() as restore,
        ):
            for hooks in filter(None, (weight._backward_hooks for weight in weights)):
                restore.callback(hooks.update, hooks.copy())
                hooks.clear()
            generator.set_rng_state(random_state)
            out = forward()
            return torch.autograd.grad(out, weights, grad.expand_as(out))

    rehearse(torch.zeros((), device=device))  # measures the inputs and weights, but no gradient
    return Rehearsed.apply(rehearse, forward().detach(), *weights)


class Rehearsed(torch.autograd.Function):
    """Passes a result on. Backward repeats the pass that made it, until the scales have settled."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, rehearse: Callable[[Tensor], Gradients], out: Tensor, *weights: Tensor
    ) -> Tensor:
        vars(ctx)["rehearse"] = rehearse
        return out.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        rehearse = vars(ctx)["rehearse"]
        for _ in range(PASSES):
            rehearse(grad)
        return None, None, *rehearse(grad)

"""The output head and its cross-entropy loss, a chunk of tokens at a time.

A token's logits are as long as the vocabulary, and can outweigh all that the layers save for it.
But their gradient is known as soon as they are: the softmax, less 1 at the label. So forward turns
each chunk's logits into the gradients of the head's input and weight, and then lets them go.

The two gradient matmuls lose little in FP8. The logits lose more, since the softmax exponentiates
their error, so they have a switch of their own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from helpers.engines.fp8_tensors import Forms


@dataclass
class Head:
    """The head's weight, in the forms that its three matmuls read."""

    ops: Any
    fp8_logits: bool
    fp8_grads: bool

    def prepare(self, weight: Tensor, dtype: torch.dtype, needs: list[bool]) -> None:
        """`needs` says which gradients are wanted: the input's, and the weight's."""
        self.needs, self.plain = needs, weight if self.fp8_logits else weight.to(dtype)
        forms = Forms(rows=self.fp8_logits, columns=self.fp8_grads and needs[0])
        self.fp8: Any = self.ops.cast([self.plain], "e4m3", forms) if any(forms) else None

    def chunk(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Any, Any]:
        """These tokens' summed loss, and its gradients."""
        ops, (needs_x, needs_weight), weight = self.ops, self.needs, self.fp8
        forms = Forms(rows=self.fp8_logits, columns=self.fp8_grads and needs_weight)
        x8: Any = ops.cast([x], "e4m3", forms) if any(forms) else None
        if self.fp8_logits:
            logits = ops.matmul(x8.rows, weight.rows, x.dtype, fast_accum=True)
        else:
            logits = x @ self.plain.T
        if not self.fp8_grads:
            loss, grad = ops.cross_entropy(logits, labels, Forms(plain=any(self.needs)))
            d_x = grad.plain @ self.plain if needs_x else None
            return loss, d_x, grad.plain.T @ x if needs_weight else None
        loss, grad = ops.cross_entropy(logits, labels, Forms(needs_x, needs_weight))
        del logits
        # No fast accumulator here: it would drop the many tiny probabilities beside the label's.
        d_x = ops.matmul(grad.rows, weight.columns, x.dtype) if needs_x else None
        return loss, d_x, ops.matmul(grad.columns, x8.columns, x.dtype) if needs_weight else None


class HeadLoss(torch.autograd.Function):
    """x [tokens, width], the head's weight, a label for each token -> the summed loss."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, head: Head, learning: bool
    ) -> Tensor:
        head.prepare(weight, x.dtype, [learning and need for need in ctx.needs_input_grad[:2]])
        total, d_x, d_weight = x.new_zeros((), dtype=torch.float32), [], None
        for chunk in zip(x.split(head.ops.CHUNK), labels.split(head.ops.CHUNK), strict=True):
            loss, d_rows, part = head.chunk(*chunk)
            total += loss
            d_x.append(d_rows)
            d_weight = part if d_weight is None else d_weight.add_(part)
            del part  # it is as large as the weight
        ctx.dtypes = x.dtype, weight.dtype
        ctx.save_for_backward(torch.cat(d_x) if head.needs[0] else None, d_weight)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weight = (
            None if g is None else torch.mul(g, factor, out=torch.empty_like(g, dtype=dtype))
            for g, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return d_x, d_weight, None, None, None

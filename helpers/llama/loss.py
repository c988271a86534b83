"""The output head and its cross-entropy loss, a chunk of tokens at a time.

A token's logits are as long as the vocabulary, and can outweigh all that the layers save for it.
But their gradient is known as soon as they are: the softmax, less 1 at the label. So forward turns
each chunk's logits into the gradients of the head's input and weight, and then lets them go.

The two gradient matmuls lose little in FP8. The logits lose more, since the softmax exponentiates
their error, so they have a switch of their own.
"""

# `Forms` decides which parts of an `Operand` are None, and mypy cannot follow that.
# mypy: no-strict-optional

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from helpers.engines.derivatives import refuse_second_derivative
from helpers.engines.fp8_tensors import Forms, Fp8, constant
from helpers.llama.ops import Ops


@dataclass
class Head:
    """The head's weight, in the forms that its three matmuls read."""

    ops: Ops
    fp8_logits: bool
    fp8_grads: bool

    def prepare(self, weight: Tensor, dtype: torch.dtype, needs: list[bool]) -> None:
        """`needs` says which gradients are wanted: the input's, and the weight's."""
        self.needs, self.plain = needs, weight if self.fp8_logits else weight.to(dtype)
        if self.fp8_logits:
            self.rows = self.ops.cast_weights([weight])
        if self.fp8_grads and needs[0]:  # this copy has one scale: no logit is computed from it
            self.columns = self.ops.cast(self.plain, Forms(columns=True)).columns

    def chunk(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """These tokens' summed loss, and its gradients."""
        ops, (needs_x, needs_weight) = self.ops, self.needs
        forms = Forms(rows=self.fp8_logits, columns=self.fp8_grads and needs_weight)
        x8 = ops.cast(x, forms) if any(forms) else None
        if self.fp8_logits:
            logits = ops.matmul(x8.rows, self.rows, x.dtype, fast_accum=True)
        else:
            logits = x @ self.plain.T
        if not self.fp8_grads:
            loss, grad = ops.cross_entropy(logits, labels, Forms(plain=any(self.needs)))
            d_x = grad.plain @ self.plain if needs_x else None
            return loss, d_x, grad.plain.T @ x if needs_weight else None
        loss, grad = ops.cross_entropy(logits, labels, Forms(needs_x, needs_weight))
        del logits
        d_x = self.fp8_input_grad(grad.rows, labels, x.dtype) if needs_x else None
        return loss, d_x, ops.matmul(grad.columns, x8.columns, x.dtype) if needs_weight else None

    def fp8_input_grad(self, grad: Fp8, labels: Tensor, dtype: torch.dtype) -> Tensor:
        """A token's gradient sums to zero over the vocabulary, but once rounded it does not.

        The excess is small, but it mostly has one sign, and the rows of a trained head have much
        in common. So it would push every token the same way. We take it off the label's entry.
        """
        # No fast accumulator here: it would drop the many tiny probabilities beside the label's.
        d_x = self.ops.matmul(grad, self.columns, dtype)
        ones = self.columns.data.new_ones((16, len(self.plain)))  # FP8 matmuls need 16 rows
        excess = self.ops.matmul(grad, Fp8(ones, constant(1.0, ones.device)), torch.float32)[:, :1]
        return d_x.addcmul_(self.plain[labels.clamp(min=0)], excess, value=-1)


class HeadLoss(torch.autograd.Function):
    """x [tokens, width], the head's weight, a label for each token -> the summed loss."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, head: Head, learning: bool
    ) -> Tensor:
        head.prepare(weight, x.dtype, [learning and need for need in ctx.needs_input_grad[:2]])
        total, d_x, d_weight = x.new_zeros((), dtype=torch.float32), [], None
        # A plain gradient overwrites the logits. One in FP8 needs as many bytes again.
        tokens = head.ops.CHUNK // 2 if head.fp8_grads else head.ops.CHUNK
        for chunk in zip(x.split(tokens), labels.split(tokens), strict=True):
            loss, d_rows, part = head.chunk(*chunk)
            total += loss
            d_x.append(d_rows)
            d_weight = part if d_weight is None else d_weight.add_(part)
            del part  # it is as large as the weight
        ctx.dtypes = x.dtype, weight.dtype
        ctx.save_for_backward(torch.cat(d_x) if head.needs[0] else None, d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        d_x, d_weight = (
            None if g is None else torch.mul(g, factor, out=torch.empty_like(g, dtype=dtype))
            for g, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return d_x, d_weight, None, None, None


class TiedLookup(torch.autograd.Function):
    """Token ids, and an embedding that the head shares -> the tokens' rows, and the head's weight.

    Autograd would make a gradient as large as the table for the lookup, and another for the head.
    Here the head's comes back through the second output, and the tokens' rows are added into it.
    """

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding = padding  # the one row that the lookup must not train
        return weight[ids], weight.detach()

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_weight: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        d_rows = d_rows.masked_fill((ids == ctx.padding)[..., None], 0)
        return None, d_weight.index_put_((ids,), d_rows, accumulate=True), None

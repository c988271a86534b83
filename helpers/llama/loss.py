"""The output head and its cross-entropy loss, a chunk of tokens at a time.

A token's logits are as long as the vocabulary, and can outweigh all that the layers save for it.
But their gradient is known as soon as they are: the softmax, less 1 at the label. So forward turns
each chunk's logits into gradients, and then lets them go.

The two gradient matmuls lose little in FP8. The logits lose more, since the softmax exponentiates
their error, so they have a switch of their own.
"""

# `Forms` decides which parts of an `Operand` are None, and mypy cannot follow that.
# mypy: no-strict-optional

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from helpers.engines.derivatives import refuse_second_derivative
from helpers.engines.fp8_tensors import Forms, Fp8, constant
from helpers.llama.ops import Ops
from helpers.llama.projection import running_total


@dataclass
class Head:
    """The head's weight, in the forms that its three matmuls read."""

    ops: Ops
    weight: Tensor
    fp8_logits: bool
    fp8_grads: bool

    def prepare(self, dtype: torch.dtype, needs: list[bool]) -> None:
        """`needs` says which gradients are wanted: the input's, and the weight's."""
        self.needs, self.plain = needs, self.weight if self.fp8_logits else self.weight.to(dtype)
        if self.fp8_logits:
            self.rows = self.ops.cast_weights([self.weight])

    @cached_property
    def columns(self) -> Fp8:
        """This copy has one scale, since no logit is computed from it."""
        return self.ops.cast(self.plain, Forms(columns=True)).columns

    def logits(self, x: Tensor) -> Tensor:
        if not self.fp8_logits:
            return x @ self.plain.T
        return self.ops.matmul(self.ops.cast(x, Forms(rows=True)).rows, self.rows, x.dtype, True)

    def chunk(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """These tokens' summed loss, and its gradients."""
        logits, (needs_x, needs_weight) = self.logits(x), self.needs
        loss = self.ops.cross_entropy(logits, labels, logits if any(self.needs) else None)[0].sum()
        return (
            loss,
            logits @ self.plain if needs_x else None,
            logits.T @ x if needs_weight else None,
        )

    def fp8_chunk(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """The same, but in place of the weight's gradient come the arguments of `operands`."""
        ops, (needs_x, needs_weight), d_x = self.ops, self.needs, None
        scale = constant(2.0**-15, x.device)  # no probability exceeds 1
        codes = x.new_empty((len(x), len(self.plain)), dtype=ops.E5M2)
        # The logits take two bytes each, so only a quarter of them exist at a time.
        quarters = zip(*(each.split(ops.CHUNK // 4) for each in (x, labels, codes)), strict=True)
        results = [ops.cross_entropy(self.logits(a), b, Fp8(c, scale)) for a, b, c in quarters]
        losses, excess = map(torch.cat, zip(*results, strict=True))
        if needs_x:
            # No fast accumulator here: it would drop the many tiny probabilities.
            d_x = ops.matmul(Fp8(codes, scale), self.columns, x.dtype)
            # A token's gradient sums to zero over the vocabulary, but once rounded it does not. The
            # excess mostly has one sign, and the rows of a trained head have much in common. So it
            # would push every token the same way. We take it off the label's entry.
            d_x.addcmul_(self.plain[labels.clamp(min=0)], excess[:, None], value=-1)
        return losses.sum(), d_x, [codes, x, scale] if needs_weight else []


def operands(ops: Ops, codes: Tensor, x: Tensor, scale: Tensor) -> tuple[Fp8, Fp8]:
    """Of the matmul that gives the weight's gradient, from the logits' gradient and the input."""
    return Fp8(ops.transpose([codes], None), scale), ops.cast(x, Forms(columns=True)).columns


def added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None else total.add_(part)


def times(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Without an axis, the factor would first be rounded to x's dtype."""
    return torch.mul(x, factor[None], out=torch.empty_like(x, dtype=dtype))


class HeadLoss(torch.autograd.Function):
    """x [tokens, width], the head's weight, a label for each token -> the summed loss.

    In FP8, the last chunk's matmul for the weight's gradient waits until backward. It can then
    write the final gradient directly, and a short batch never holds a second table of that size.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, head: Head, learning: bool
    ) -> Tensor:
        head.prepare(x.dtype, [learning and need for need in ctx.needs_input_grad[:2]])
        ops, total, d_x, d_weight = head.ops, x.new_zeros((), dtype=torch.float32), [], None
        waiting: list[Tensor] = []
        for chunk in zip(x.split(ops.CHUNK), labels.split(ops.CHUNK), strict=True):
            if waiting:
                pair, waiting = operands(ops, *waiting), []
                d_weight = added(d_weight, ops.matmul(*pair, x.dtype))
                del pair
            if head.fp8_grads and any(head.needs):
                loss, d_rows, waiting = head.fp8_chunk(*chunk)
            else:
                loss, d_rows, part = head.chunk(*chunk)
                d_weight, part = added(d_weight, part), None  # it is as large as the weight
            total += loss
            d_x.append(d_rows)
        ctx.ops, ctx.weight = ops, head.weight
        ctx.save_for_backward(torch.cat(d_x) if head.needs[0] else None, d_weight, *waiting)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (d_x, earlier, *waiting), dtype, d_weight = ctx.saved_tensors, ctx.weight.dtype, None
        if waiting:
            pair = operands(ctx.ops, waiting[0], waiting[1], waiting[2] * factor)
            if earlier is not None:
                d_weight = ctx.ops.matmul(*pair, dtype).addcmul_(earlier, factor)
            elif (total := running_total(ctx.weight)) is not None:
                ctx.ops.add_matmul(total, *pair)
            else:
                d_weight = ctx.ops.matmul(*pair, dtype)
        elif earlier is not None:
            d_weight = times(earlier, factor, dtype)
        return None if d_x is None else times(d_x, factor, d_x.dtype), d_weight, None, None, None


class TiedLookup(torch.autograd.Function):
    """Token ids, and an embedding that the head shares -> the tokens' rows, and the head's weight.

    Autograd would make a gradient as large as the table for the lookup, and another for the head.
    Here the head's comes back through the second output, and the tokens' rows are added into it.
    """

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.padding = weight, padding  # the one row that the lookup must not train
        return weight[ids], weight.detach()

    @staticmethod
    def backward(
        ctx: Any, d_rows: Tensor | None, d_weight: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if d_rows is not None:
            # Without `d_weight`, the head has added its part to `.grad`, or has none.
            total = running_total(ctx.weight) if d_weight is None else d_weight
            if total is None:
                total = d_weight = torch.zeros_like(ctx.weight)
            (ids,) = ctx.saved_tensors
            d_rows = d_rows.masked_fill((ids == ctx.padding)[..., None], 0)
            total.index_put_((ids,), d_rows, accumulate=True)
        return None, d_weight, None

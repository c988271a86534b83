"""A Llama decoder layer whose matmuls, and most of whose saved activations, are in FP8.

    x -> RMSNorm -> Q, K, V -> rotation -> attention -> output projection -> + x
    x -> RMSNorm -> gate, up -> SiLU(gate) * up -> down projection -> + x

`engines/fused.py` explains a linear layer's three matmuls. Backward recomputes each projection's
input on the way to its FP8 transpose, so a token saves only this:

    the two RMSNorms' normalized inputs   E4M3   1 byte a value
    gate and up                           E4M3   1
    Q, K, V and attention's output        BF16   2, saved by attention itself

A real model's outliers are in a few tokens, and in a few channels. So in forward each token has a
scale of its own, under which its largest value is exact. A weight has a scale for each row. In
backward, every other tensor has one scale.

`families` lists how the relatives differ. Each further RMSNorm saves its normalized input in E4M3.
"""

# `Forms` decides which parts of an `Operand` are None, and mypy cannot follow that.
# mypy: no-strict-optional

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from helpers.engines.derivatives import graph_is_retained, refuse_second_derivative
from helpers.engines.fp8_tensors import Fp8, Norm, Operand
from helpers.families import family_of, part, projections
from helpers.llama.ops import Ops
from helpers.llama.projection import Projection

Grads = tuple[Tensor | None, ...]


class Parts:
    """A decoder layer's parts, as they are in this call."""

    def __init__(self, layer: nn.Module, ops: Ops, shape: torch.Size) -> None:
        self.ops, self.family = ops, (family := family_of(layer))
        self.shape, attention = shape, part(layer, family.attention)
        self.multiplier = part(layer, family.multiplier) if family.multiplier else 1
        self.projections = [Projection(ops, *group) for group in projections(layer)]
        self.qkv, self.output, self.gate_up, self.down = self.projections
        self.heads = [height // attention.head_dim for height in self.qkv.heights]
        if len(self.heads) == 1:  # one layer makes all three
            shared = attention.num_key_value_heads
            self.heads = [self.heads[0] - 2 * shared, shared, shared]

        norms = [part(layer, path) for path in family.all_norms]
        weights, eps = [n.weight for n in norms], [getattr(n, family.epsilon) for n in norms]
        if family.one_plus:
            weights = [*(1 + torch.cat(weights).float()).split_with_sizes([*map(len, weights)])]
        early = 1 + len(family.head_norms)
        self.early_norms, self.late_norms = weights[:early], weights[early:]
        self.early_eps, self.late_eps = eps[:early], eps[early:]

    def settings(self) -> tuple[object, ...]:
        """All that the layer's launches depend on, besides its inputs and its parameters."""
        found: list[object] = [self.family, self.multiplier, *self.early_eps, *self.late_eps]
        for each in self.projections:
            found += (
                each.shape,
                each.trains,
                *(outputs.indices(2**31) for _, outputs in each.biases),
            )
            for stack in each.adapters:
                found += stack.factor, stack.dropout, *(rows.start for rows, _ in stack.b_places)
        return *found, *self.heads

    def before(self, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        return BeforeAttention.apply(self, x, cos, sin, *self.early_norms, *self.qkv.parameters)

    def after(self, x: Tensor, attended: Tensor) -> Sequence[Tensor]:
        own = self.output.parameters + self.gate_up.parameters + self.down.parameters
        return [AfterAttention.apply(self, x, attended, *self.late_norms, *own)]

    def add(self, x: Tensor, branch: Tensor, index: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """x plus the output of attention (index 1) or of the MLP (2), and what to save."""
        if self.family.branch_norms:
            return self.ops.add_norm(x, branch, self.late_norms[index], self.late_eps[index])
        return torch.add(x, branch, alpha=self.multiplier), ()

    def add_backward(self, grad: Tensor, saved: list[Tensor]) -> tuple[Tensor, ...]:
        """The gradient of the branch, and of its norm's weight if it has one."""
        if saved:
            return self.ops.norm_backward(grad, None, Norm(*saved))
        return (grad if self.multiplier == 1 else grad * self.multiplier,)


def norm_and_projection_backward(
    projection: Projection, grad: Operand, skip_grad: Tensor, norm: Norm
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """The gradients of x, of the norm's weight, and of the projection that follows the norm."""
    ops, dtype, scale = projection.ops, skip_grad.dtype, projection.input_scale()
    d_x, d_weight = ops.norm_backward(projection.input_grad(grad, dtype), skip_grad, norm)
    normed = ops.rebuild_rms_norm(norm, scale, projection.saved_input_forms, dtype)
    return d_x, d_weight, projection.parameter_grads(grad, normed)


def start_backward(ctx: Any) -> tuple[Any, tuple[Tensor, ...]]:
    """Autograd frees only the saved tensors. A loss that the user keeps would keep the parts."""
    refuse_second_derivative()
    saved, parts = ctx.saved_tensors, ctx.parts
    if not graph_is_retained():
        del ctx.parts
    return parts, saved


class BeforeAttention(torch.autograd.Function):
    """x -> x, Q, K, V. Passing x through lets one kernel add the skip connection's gradient."""

    @staticmethod
    def forward(
        ctx: Any, parts: Parts, x: Tensor, cos: Tensor, sin: Tensor, *_: Tensor
    ) -> tuple[Tensor, ...]:
        ops, qkv, (batch, time, width) = parts.ops, parts.qkv, x.shape
        (weight, *head_weights), (eps, *head_eps) = parts.early_norms, parts.early_eps
        normed, norm = ops.rms_norm(x := x.view(-1, width), weight, eps, qkv.input_forms)
        joined = qkv.output(normed, x.dtype).view(batch, time, sum(parts.heads), -1)
        q, k, v, *saved = ops.rotate(joined, parts.heads, cos, sin, head_weights, head_eps)
        rotation = cos, sin, *head_weights, *saved
        ctx.parts, ctx.count = parts, len(rotation)
        # The weights are saved so that autograd refuses a backward pass after they have changed.
        ctx.save_for_backward(*norm, *rotation, *qkv.parameters)
        return x, q, k, v

    @staticmethod
    def backward(ctx: Any, skip_grad: Tensor, *grads: Tensor) -> Grads:
        parts, saved = start_backward(ctx)
        qkv, (batch, time, *_) = parts.qkv, grads[0].shape
        d_joined, *d_head_weights = qkv.ops.rotate_backward(*grads, *saved[4 : 4 + ctx.count])
        grad = qkv.cast_gradient(d_joined.view(batch * time, -1))
        del d_joined
        d_x, d_weight, own = norm_and_projection_backward(qkv, grad, skip_grad, Norm(*saved[:4]))
        return None, d_x.view(batch, time, -1), None, None, d_weight, *d_head_weights, *own


class AfterAttention(torch.autograd.Function):
    """x, attended -> the layer's output. Attention has saved that second input already."""

    @staticmethod
    def forward(ctx: Any, parts: Parts, x: Tensor, attended: Tensor, *parameters: Tensor) -> Tensor:
        ops, gate_up, down, dtype = parts.ops, parts.gate_up, parts.down, x.dtype
        flat = attended.view(x.shape[0], -1)
        branch = parts.output.output(Operand(ops.cast_tokens(flat), None, flat), dtype)
        x, first = parts.add(x, branch, 1)

        normed, norm = ops.rms_norm(x, parts.late_norms[0], parts.late_eps[0], gate_up.input_forms)
        gelu = parts.family.gelu
        activated, hidden = ops.swiglu(gate_up.output(normed, dtype), down.input_forms, gelu)
        x, second = parts.add(x, down.output(activated, dtype), 2)
        ctx.parts, ctx.count = parts, len(first)
        ctx.save_for_backward(attended, *hidden, *norm, *first, *second, *parameters)
        return torch.ops.aten._unsafe_view.default(x, parts.shape)  # FSDP cannot hook a true view

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> Grads:
        (parts, (attended, *saved)), count = start_backward(ctx), ctx.count
        ops, output, gate_up, down = parts.ops, parts.output, parts.gate_up, parts.down
        hidden, norm, saved = Fp8(*saved[:2]), Norm(*saved[2:6]), saved[6:]
        out_grad, dtype = out_grad.contiguous().view(-1, out_grad.shape[-1]), out_grad.dtype

        d_branch, *d_second = parts.add_backward(out_grad, saved[count : 2 * count])
        grad = down.cast_gradient(d_branch)
        forms = gate_up.grad_forms, down.saved_input_forms
        settings = down.input_scale(), *forms, gate_up.row_scales(), parts.family.gelu
        d_activated = down.input_grad(grad, dtype)
        hidden_grad, activated = ops.swiglu_backward(d_activated, hidden, *settings)
        del d_activated  # these are the layer's largest tensors, so free each once it is spent
        of_down = down.parameter_grads(grad, activated)
        del grad, activated
        d_x, d_weight, of_mlp = norm_and_projection_backward(gate_up, hidden_grad, out_grad, norm)
        del hidden_grad

        d_branch, *d_first = parts.add_backward(d_x, saved[:count])
        grad = output.cast_gradient(d_branch)
        d_attended = output.input_grad(grad, dtype).view(attended.shape)
        flat = attended.view(d_x.shape[0], -1)
        rebuilt = ops.cast(flat, output.saved_input_forms, output.input_scale())
        of_output = output.parameter_grads(grad, rebuilt)
        d_norms = d_weight, *d_first, *d_second
        return None, d_x, d_attended, *d_norms, *of_output, *of_mlp, *of_down

"""The `fused` engine: an FP8 block that keeps under half as much for backward as a BF16 one.

A linear layer runs three matmuls in a step. Its input X is [tokens, inputs], its weight W is
[outputs, inputs], and the gradient G of its output is [tokens, outputs].

    output           X @ W.T   [tokens, outputs]   sums over inputs    reads X and W
    input gradient   G @ W     [tokens, inputs]    sums over outputs   reads G and W.T
    weight gradient  G.T @ X   [outputs, inputs]   sums over tokens    reads G.T and X.T

FP8 tensor cores need the sum to run along the rows of both operands, so backward has to write
transposed FP8 copies in any case. The kernel that writes X.T can recompute X on the way, from
something smaller. That leaves little to save, in bytes per token and unit of width:

    the two LayerNorms' normalized inputs   E4M3   1 + 1
    the GELU's input                        E4M3   4
    Q, K and V, and attention's output      BF16   6 + 2
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.engines import fp8_ops as ops
from helpers.engines.delayed import DelayedScales
from helpers.engines.derivatives import refuse_second_derivative
from helpers.engines.fp8_ops import Slot
from helpers.engines.fp8_tensors import Fp8, Norm
from helpers.engines.plain import LINEARS, Block, LayerNorm
from helpers.numerics.quantizers import ROLES
from helpers.numerics.recipes import Recipe
from helpers.numerics.scaling import DelayedScale
from helpers.sizes import Size

TENSORS = [*(f"{linear}.{role}" for linear in LINEARS for role in ROLES), "gelu.input"]
Slots = dict[str, Slot]


class NormQKV(torch.autograd.Function):
    """x -> x, Q, K, V. Passing x through lets one kernel add the skip connection's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor,
        weight: Tensor,
        slots: Slots,
        end_step: Callable[[], None],
    ) -> tuple[Tensor, ...]:
        x, normed, norm = ops.norm_cast(x, None, norm_weight, norm_bias, slots["qkv.input"])
        qkv = ops.output(normed, weight, slots["qkv.weight"], x.dtype)
        ctx.save_for_backward(weight, *norm)
        ctx.slots, ctx.end_step = slots, end_step
        return x, *qkv.chunk(3, dim=1)

    @staticmethod
    def backward(ctx: Any, skip_grad: Tensor, *qkv_grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        norm, slots = Norm(*saved), ctx.slots
        grad, grad_t = ops.cast_and_transpose(list(qkv_grads), slots["qkv.grad"])
        d_weight = ops.weight_grad(grad_t, ops.rebuild_norm(norm, slots["qkv.input"]))
        d_normed = ops.input_grad(grad, weight, slots["qkv.weight"], skip_grad.dtype)
        ctx.end_step()  # this is the block's last cast
        return *ops.norm_backward(d_normed, skip_grad, norm), d_weight, None, None


class Projection(torch.autograd.Function):
    """Keeps its BF16 input, which costs nothing: attention keeps the same tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, slots: Slots) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.slots = slots
        return ops.output(ops.cast(x, slots["proj.input"]), weight, slots["proj.weight"], x.dtype)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), slots = ctx.saved_tensors, ctx.slots
        grad, grad_t = ops.cast_and_transpose([out_grad], slots["proj.grad"])
        d_weight = ops.weight_grad(grad_t, ops.rebuild(x, slots["proj.input"]))
        return ops.input_grad(grad, weight, slots["proj.weight"], x.dtype), d_weight, None


class NormMLP(torch.autograd.Function):
    """x, branch -> y, fc2(GELU(fc1(LayerNorm(y)))), where y = x + branch."""

    @staticmethod
    def forward(ctx: Any, slots: Slots, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, branch, norm_weight, norm_bias, w1, w2 = inputs
        y, normed, norm = ops.norm_cast(x, branch, norm_weight, norm_bias, slots["fc1.input"])
        hidden = ops.matmul_to_fp8(normed, ops.cast(w1, slots["fc1.weight"]), slots["gelu.input"])
        activated = ops.gelu_cast(hidden, slots["gelu.input"], slots["fc2.input"])
        ctx.save_for_backward(hidden.data, w1, w2, *norm)  # no 16-bit tensor at all
        ctx.slots = slots
        return y, ops.output(activated, w2, slots["fc2.weight"], y.dtype)

    @staticmethod
    def backward(ctx: Any, skip_grad: Tensor, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, w1, w2, *saved = ctx.saved_tensors
        norm, slots, dtype = Norm(*saved), ctx.slots, out_grad.dtype
        hidden = Fp8(codes, slots["gelu.input"].inverse_scale)

        grad, out_grad_t = ops.cast_and_transpose([out_grad], slots["fc2.grad"])
        d_activated = ops.input_grad(grad, w2, slots["fc2.weight"], dtype)
        del grad  # the step's peak is here, so free each tensor the moment it is spent
        grad, grad_t, activated_t = ops.gelu_backward(
            d_activated, hidden, slots["fc1.grad"], slots["fc2.input"]
        )
        del d_activated
        d_w2 = ops.weight_grad(out_grad_t, activated_t)
        del out_grad_t, activated_t
        d_w1 = ops.weight_grad(grad_t, ops.rebuild_norm(norm, slots["fc1.input"]))
        d_normed = ops.input_grad(grad, w1, slots["fc1.weight"], dtype)
        d_y, d_norm_weight, d_norm_bias = ops.norm_backward(d_normed, skip_grad, norm)
        return None, d_y, d_y, d_norm_weight, d_norm_bias, d_w1, d_w2


class NormAlone(torch.autograd.Function):
    """The same kernels for a norm that no FP8 matmul follows. Its output is not rounded to FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        unscaled: Any = None
        _, out, norm = ops.norm_cast(x, None, weight, bias, Slot(x.dtype, unscaled, None))
        ctx.save_for_backward(*norm)
        return out.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        refuse_second_derivative()
        return ops.norm_backward(grad.contiguous(), None, Norm(*ctx.saved_tensors))


class FinalNorm(LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1]).contiguous()
        return NormAlone.apply(rows, self.weight, self.bias).view(input.shape)


class FusedBlock(Block):
    final_norm = FinalNorm

    def __init__(self, size: Size, recipe: Recipe, index: int = 0) -> None:
        super().__init__(size, recipe)
        self.delayed = DelayedScales(TENSORS, recipe)
        # The GELU's input is measured only after its cast, so it needs headroom to show growth.
        self.delayed.limits[TENSORS.index("gelu.input")] /= 2

    def forward(self, x: Tensor) -> Tensor:
        shape, slots = x.shape, self.delayed.slots()
        attention = self.norm1.weight, self.norm1.bias, self.qkv.weight
        x = x.flatten(0, 1).contiguous()
        x, *qkv = NormQKV.apply(x, *attention, slots, self.delayed.end_step)
        attended = self.attend(*(part.view(shape) for part in qkv)).flatten(0, 1)
        branch = self.drop(Projection.apply(attended, self.proj.weight, slots))
        mlp = self.norm2.weight, self.norm2.bias, self.fc1.weight, self.fc2.weight
        x, out = NormMLP.apply(slots, x, branch, *mlp)
        if out.requires_grad:
            out.register_hook(refuse_second_derivative)
        return (x + self.drop(out)).view(shape)

    def scales(self) -> dict[str, DelayedScale]:
        return self.delayed.by_name()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if "tops" in self._buffers:  # in the first release's pickles, the block holds its scales
            self.delayed = delayed = DelayedScales(TENSORS, self.recipe)
            delayed.scale, delayed.history = self.get_buffer("scale"), self.get_buffer("history")
            delayed.limits = self.get_buffer("tops")
            del self.scale, self.history, self.tops, self.dtypes

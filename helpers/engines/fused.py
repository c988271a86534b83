"""The `fused` engine: an FP8 block that keeps under half as much for backward as a BF16 one.

Per token, in multiples of the width, it keeps 14 bytes: the two normalized inputs (1 + 1) and the
GELU's input (4) in E4M3, and Q, K, V (6) and attention's output (2) in BF16. Backward rebuilds
each weight gradient's FP8 operand from those while it casts. No matmul is repeated.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.engines import fp8_ops as ops
from helpers.engines.fp8_ops import DTYPES, Fp8, Norm, Slot
from helpers.engines.plain import LINEARS, Block
from helpers.numerics.quantizers import ROLES
from helpers.numerics.recipes import Recipe
from helpers.numerics.scaling import DelayedScale
from helpers.sizes import Size

TENSORS = [*(f"{linear}.{role}" for linear in LINEARS for role in ROLES), "gelu.input"]
Slots = dict[str, Slot]


def output(x: Fp8, weight: Tensor, slot: Slot, dtype: torch.dtype) -> Tensor:
    return ops.matmul(x, ops.cast(weight, slot), dtype, fast=True)


def input_grad(grad: Fp8, weight: Tensor, slot: Slot, dtype: torch.dtype) -> Tensor:
    """Casting the weight again is cheap, and saves keeping a copy of every one."""
    return ops.matmul(grad, ops.rebuild(weight, slot), dtype, fast=True)


def weight_grad(grad_t: Fp8, x_t: Fp8) -> Tensor:
    return ops.matmul(grad_t, x_t, torch.float32)


class NormQKV(torch.autograd.Function):
    """x -> x, Q, K, V. Passing x through lets one kernel add the skip connection's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        shift: Tensor,
        weight: Tensor,
        slots: Slots,
        end_step: Callable[[], None],
    ) -> tuple[Tensor, ...]:
        x, normed, norm = ops.norm_cast(x, None, gain, shift, slots["qkv.input"])
        qkv = output(normed, weight, slots["qkv.weight"], x.dtype)
        ctx.save_for_backward(weight, *norm)
        ctx.slots, ctx.end_step = slots, end_step
        return x, *qkv.chunk(3, dim=1)

    @staticmethod
    def backward(ctx: Any, skip_grad: Tensor, *qkv_grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        norm, slots = Norm(*saved), ctx.slots
        grad, grad_t = ops.cast_gradient(list(qkv_grads), slots["qkv.grad"])
        d_weight = weight_grad(grad_t, ops.rebuild_norm(norm, slots["qkv.input"]))
        d_normed = input_grad(grad, weight, slots["qkv.weight"], skip_grad.dtype)
        ctx.end_step()  # this is the block's last cast
        return *ops.norm_backward(d_normed, skip_grad, norm), d_weight, None, None


class Projection(torch.autograd.Function):
    """Keeps its BF16 input, which costs nothing: attention keeps the same tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, slots: Slots) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.slots = slots
        return output(ops.cast(x, slots["proj.input"]), weight, slots["proj.weight"], x.dtype)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), slots = ctx.saved_tensors, ctx.slots
        grad, grad_t = ops.cast_gradient([out_grad], slots["proj.grad"])
        d_weight = weight_grad(grad_t, ops.rebuild(x, slots["proj.input"]))
        return input_grad(grad, weight, slots["proj.weight"], x.dtype), d_weight, None


class NormMLP(torch.autograd.Function):
    """x, branch -> y, fc2(GELU(fc1(LayerNorm(y)))), where y = x + branch."""

    @staticmethod
    def forward(ctx: Any, slots: Slots, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, branch, gain, shift, w1, w2 = inputs
        y, normed, norm = ops.norm_cast(x, branch, gain, shift, slots["fc1.input"])
        kept = ops.matmul_to_fp8(normed, ops.cast(w1, slots["fc1.weight"]), slots["gelu.input"])
        activated = ops.gelu_cast(kept, slots["gelu.input"], slots["fc2.input"])
        ctx.save_for_backward(kept.data, w1, w2, *norm)  # no 16-bit tensor at all
        ctx.slots = slots
        return y, output(activated, w2, slots["fc2.weight"], y.dtype)

    @staticmethod
    def backward(ctx: Any, skip_grad: Tensor, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, w1, w2, *saved = ctx.saved_tensors
        norm, slots, dtype = Norm(*saved), ctx.slots, out_grad.dtype
        kept = Fp8(hidden, slots["gelu.input"].inverse_scale)

        grad, grad_t = ops.cast_gradient([out_grad], slots["fc2.grad"])
        d_w2 = weight_grad(grad_t, ops.rebuild_gelu(kept, slots["fc2.input"]))
        d_activated = input_grad(grad, w2, slots["fc2.weight"], dtype)
        del grad, grad_t  # the step's peak is here, so free each tensor the moment it is spent

        grad, grad_t = ops.cast_gradient([d_activated], slots["fc1.grad"], gelu_of=kept)
        del d_activated
        d_w1 = weight_grad(grad_t, ops.rebuild_norm(norm, slots["fc1.input"]))
        d_normed = input_grad(grad, w1, slots["fc1.weight"], dtype)
        d_y, d_gain, d_shift = ops.norm_backward(d_normed, skip_grad, norm)
        return None, d_y, d_y, d_gain, d_shift, d_w1, d_w2


class FusedBlock(Block):
    scale: Tensor
    history: Tensor
    tops: Tensor

    def __init__(self, size: Size, recipe: Recipe, index: int = 0) -> None:
        super().__init__(size, recipe)
        formats = [recipe.gradient if name.endswith("grad") else recipe.forward for name in TENSORS]
        self.dtypes = [DTYPES[name] for name in formats]
        state = {
            "scale": torch.ones(len(TENSORS)),
            "history": torch.zeros(recipe.history, len(TENSORS)),
            "tops": torch.tensor([torch.finfo(d).max / 2**recipe.margin for d in self.dtypes]),
        }
        # The GELU's input is measured only after its cast, so it needs headroom to show growth.
        state["tops"][TENSORS.index("gelu.input")] /= 2
        for name, tensor in state.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        shape, slots, norm1, norm2 = x.shape, self.slots(), self.norm1, self.norm2
        x = x.flatten(0, 1).contiguous()
        x, *qkv = NormQKV.apply(x, norm1.weight, norm1.bias, self.qkv.weight, slots, self.end_step)
        attended = self.attend(*(part.view(shape) for part in qkv)).flatten(0, 1)
        branch = self.drop(Projection.apply(attended, self.proj.weight, slots))
        mlp = norm2.weight, norm2.bias, self.fc1.weight, self.fc2.weight
        x, out = NormMLP.apply(slots, x, branch, *mlp)
        return (x + self.drop(out)).view(shape)

    def slots(self) -> Slots:
        """A snapshot of the scales, so that backward reads what forward wrote."""
        inverses = (
            self.scale[:, None].expand(-1, 4).reciprocal()[:, 0]
        )  # 16-byte aligned, for cuBLAS
        amaxes = list(self.history[0]) if torch.is_grad_enabled() else [None] * len(TENSORS)
        return dict(zip(TENSORS, map(Slot, self.dtypes, inverses, amaxes), strict=True))

    def end_step(self) -> None:
        ops.update_scales(self.scale, self.history, self.tops)

    def scales(self) -> dict[str, DelayedScale]:
        return {
            name: DelayedScale(self.scale[i], self.history[:, i]) for i, name in enumerate(TENSORS)
        }

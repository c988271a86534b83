"""torchao's 8-bit AdamW, with the same state and arithmetic, in half the time.

A moment is stored as a code for the nearest of 256 values. torchao searches for that value, with
ten lookups. Here one lookup does it, in a table with an entry for every FP16 number.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchao.optim import AdamW8bit, quant_utils

from helpers.training.optimizers import adamw_update, compile_for_each_shape


@functools.cache
def nearest_codes(signed: bool, device: torch.device) -> Tensor:
    numbers = torch.arange(2**16).short().view(torch.float16).float()
    values = torch.tensor(quant_utils.create_dynamic_map(signed))
    return quant_utils.quantize_8bit_with_qmap(numbers, values).to(device)


class Moment:
    """A `StoredMoment` of 8-bit codes. Each row has a scale."""

    def __init__(self, codes: Tensor, scale: Tensor, values: Tensor, table: Tensor) -> None:
        self.codes, self.scale, self.values, self.table = codes, scale, values, table

    def float(self) -> Tensor:
        return self.values[self.codes.int()] * self.scale[:, None]

    def copy_(self, moment: Tensor) -> None:
        scale = moment.abs().amax(1).clamp(min=1e-12)
        bits = (moment / scale[:, None]).half().view(torch.int16).int() & 0xFFFF
        self.codes.copy_(self.table[bits])
        self.scale.copy_(scale)


@compile_for_each_shape
def update(
    weight: Tensor,
    grad: Tensor,
    step: Tensor,
    moments: Sequence[Tensor | tuple[Tensor, Tensor, Tensor, Tensor]],
    settings: Sequence[Tensor | float],
) -> None:
    first, second = (Moment(*each) if isinstance(each, tuple) else each for each in moments)
    adamw_update(weight, grad, step, (first, second), settings)


class EightBitAdamW(AdamW8bit):
    block_size = 256  # values that share a scale

    def add_param_group(self, param_group: dict[str, object]) -> None:
        """torchao keeps the rate and the step count on the CPU, where a graph would freeze them."""
        super().add_param_group(param_group)
        for weight in (group := self.param_groups[-1])["params"]:
            group["lr"] = group["lr"].to(weight.device)
            self.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": self._new_buffer(weight, True),
                "exp_avg_sq": self._new_buffer(weight, False),
            }

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            settings = group["lr"], *group["betas"], group["weight_decay"], group["eps"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, data, grad = self.state[weight], weight.data, weight.grad
                moments = [state["exp_avg"], state["exp_avg_sq"]]
                if hasattr(moments[0], "codes"):  # a small weight's moments stay in FP32
                    data, grad = self.rows(data), self.rows(grad)
                    moments = [
                        (self.rows(m.codes), m.scale, m.qmap, nearest_codes(m.signed, m.device))
                        for m in moments
                    ]
                update(data, grad, state["step"].add_(1), moments, settings)
        return loss

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1, self.block_size).data

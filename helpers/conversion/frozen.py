"""Frozen weights that are held in FP8 only. What the rounding takes from them is lost for good."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.conversion.mixins import Mixin, mix_in, restore
from helpers.engines.llama.lora import base_of, is_lora
from helpers.engines.llama.projection import full_weight


class StoredLinear(Mixin):
    """Its weight holds E4M3 codes as one row of plain bytes.

    So `.to(dtype)` leaves them alone, and code that takes them for the matrix fails at once.
    """

    attributes = ("weight_scale", "weight_dtype")
    weight: Tensor
    bias: Tensor | None
    weight_dtype: torch.dtype

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, full_weight(self).to(input.dtype), self.bias)

    def before_restoring(self) -> None:
        self.weight.data = full_weight(self)

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = full_weight(self, "cpu")  # the GPU may have no room

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:
            restore(self)
        torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, stored in FP8"


class MergesIntoStored(Mixin):
    """peft merges by adding to the weight, so the weight first gets its own dtype back."""

    def merge(self, *args: Any, **kwargs: Any) -> None:
        restore(self.base_layer)
        super().merge(*args, **kwargs)  # type: ignore[misc]


def store(modules: list[Any], ops: Any) -> None:
    """Round the weights of layers that share an input, just as their `Projection` would."""
    linears = [base_of(module) for module in modules]
    for linear in linears:  # if it is stored already, storing it again changes nothing
        restore(linear)
    with torch.cuda.device_of(linears[0].weight):
        stacked = ops.cast_weights([linear.weight.detach() for linear in linears])
    codes = stacked.data.to(torch.float8_e4m3fn).view(torch.uint8).flatten()
    scale = stacked.inverse_scale.item()
    for linear, part in zip(linears, codes.split([n.weight.numel() for n in linears]), strict=True):
        mix_in(linear, StoredLinear, weight_scale=scale, weight_dtype=linear.weight.dtype)
        linear.weight.grad, linear.weight.data = None, part
    for module in filter(is_lora, modules):
        mix_in(module, MergesIntoStored)

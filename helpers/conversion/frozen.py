"""Frozen weights that the GPU holds in FP8 only. The originals wait in the CPU's memory.

Saving, merging and undoing all use the originals. An update that is merged into rounded weights
would be lost when they are rounded again, since it is far smaller than a step of FP8.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.conversion.mixins import Mixin, mix_in, restore
from helpers.llama.emulated_ops import cast_weights
from helpers.llama.lora import base_of, is_lora
from helpers.llama.projection import full_weight
from helpers.numerics.updates import narrowed


class StoredLinear(Mixin):
    """Its weight holds E4M3 codes as one row of plain bytes.

    So code that takes them for the matrix fails at once.
    """

    attributes = ("weight_scales", "original_weight")
    weight: Tensor
    bias: Tensor | None
    out_features: int
    weight_scales: Tensor
    original_weight: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, full_weight(self).to(input.dtype), self.bias)

    def before_restoring(self) -> None:
        self.weight.data = full_weight(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """A move takes the codes along, and a cast is for the original."""
        like = fn(self.weight.new_empty(0, dtype=self.original_weight.dtype))
        self.original_weight = self.original_weight.to(like.dtype)
        self.weight_scales = self.weight_scales.to(like.device)
        return super()._apply(
            lambda t: t.to(like.device) if t.dtype == torch.uint8 else fn(t), *args, **kwargs
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.original_weight

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if replaced := f"{prefix}weight" in state_dict:
            restore(self)
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args)
        if replaced:
            store(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "weight_scale" in state:  # a pickle that has one scale, and only the rounded weight
            scale, dtype = vars(self).pop("weight_scale"), vars(self).pop("weight_dtype")
            values = self.weight.view(torch.float8_e4m3fn).float() * scale
            self.original_weight = values.view(self.out_features, -1).to(dtype)
            self.weight_scales = values.new_full((self.out_features,), scale)
        self.original_weight = self.original_weight.cpu()  # whatever `map_location` was

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, stored in FP8"


class MergesIntoStored(Mixin):
    """peft merges by adding to the weight, so the original comes back for as long as that lasts."""

    attributes = ("unmerged_weight",)
    base_layer: Any

    def merge(self, *args: object, **kwargs: object) -> None:
        if isinstance(self.base_layer, StoredLinear):
            self.unmerged_weight = self.base_layer.original_weight
            restore(self.base_layer)
        weight, dtype = self.base_layer.weight, self.base_layer.weight.dtype
        weight.data = weight.data.to(torch.float32, copy=True)  # 16 bits would lose a small update
        try:
            super().merge(*args, **kwargs)  # type: ignore[misc]
        finally:
            weight.data = narrowed(weight.data, dtype)

    def unmerge(self) -> None:
        super().unmerge()  # type: ignore[misc]
        if (original := vars(self).pop("unmerged_weight", None)) is not None:
            self.base_layer.weight.data.copy_(original)  # subtracting leaves rounding errors
        store(self)


@torch.inference_mode(False)
def store(module: Any) -> None:
    """Round a linear layer's weight just as its `Projection` would. It may have adapters."""
    if not isinstance(linear := base_of(module), StoredLinear):
        values, scales = cast_weights([weight := linear.weight.data])
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8).flatten()
        mix_in(linear, StoredLinear, weight_scales=scales.flatten(), original_weight=weight.cpu())
        linear.weight.grad, linear.weight.data = None, codes
    if is_lora(module):
        mix_in(module, MergesIntoStored)

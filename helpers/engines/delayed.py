"""Delayed scaling's state for the FP8 operations of one layer, whatever its architecture."""

import torch
from torch import Tensor, nn

from helpers.engines.fp8_ops import Slot, update_scales
from helpers.engines.fp8_tensors import DTYPES
from helpers.numerics.recipes import Recipe
from helpers.numerics.scaling import DelayedScale


class DelayedScales(nn.Module):
    """A scale and an amax history for each named tensor. Gradients' names end in "grad"."""

    scale: Tensor
    history: Tensor
    limits: Tensor  # the value that each tensor's amax is scaled to

    def __init__(self, names: list[str], recipe: Recipe) -> None:
        super().__init__()
        formats = [recipe.gradient if name.endswith("grad") else recipe.forward for name in names]
        self.names, self.dtypes = names, [DTYPES[name] for name in formats]
        limits = torch.tensor([torch.finfo(dtype).max / 2**recipe.margin for dtype in self.dtypes])
        self.register_buffer("limits", limits, persistent=False)
        self.register_buffer("scale", torch.ones(len(names)), persistent=False)
        self.register_buffer("history", torch.zeros(recipe.history, len(names)), persistent=False)

    def slots(self) -> dict[str, Slot]:
        """A snapshot of the scales, so that backward reads what forward wrote."""
        inverses = self.scale[:, None].expand(-1, 4).reciprocal()[:, 0]  # cuBLAS: 16-byte aligned
        amaxes = list(self.history[0]) if torch.is_grad_enabled() else [None] * len(self.names)
        return dict(zip(self.names, map(Slot, self.dtypes, inverses, amaxes), strict=True))

    def end_step(self) -> None:
        update_scales(self.scale, self.history, self.limits)

    def by_name(self) -> dict[str, DelayedScale]:
        return dict(zip(self.names, map(DelayedScale, self.scale, self.history.T), strict=True))

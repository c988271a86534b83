"""What a recipe does to one operand of a linear layer: its input, weight or output gradient."""

import torch
from torch import Tensor, nn

from helpers.formats import get_format, round_to
from helpers.recipes import Recipe
from helpers.scaling import (
    FP8_BLOCK,
    DelayedScale,
    amax,
    quantize_dequantize,
    quantize_fp8_blocks,
    scale_for,
)

ROLES = ("input", "weight", "grad")


class Quantizer(nn.Module):
    """Rounds an FP32 matrix to the recipe's format, with no scale."""

    def __init__(self, recipe: Recipe, role: str) -> None:
        super().__init__()
        self.recipe, self.role = recipe, role
        self.format = get_format(recipe.gradient if role == "grad" else recipe.forward)

    def forward(self, x: Tensor, learning: bool) -> Tensor:
        """`x` for a matmul that sums along its rows. State changes only when `learning`."""
        # Casts to 16 bits overflow to infinity, and loss scaling relies on seeing that.
        return round_to(x, self.format.name, saturate=self.format.bits <= 8)

    def down_columns(self, x: Tensor, along_rows: Tensor) -> Tensor:
        """`x` for a matmul that sums down its columns. With one scale, that is the same tensor."""
        return along_rows

    def extra_repr(self) -> str:
        return self.format.name


class CurrentQuantizer(Quantizer):
    def forward(self, x: Tensor, learning: bool) -> Tensor:
        return quantize_dequantize(x, scale_for(amax(x), self.format), self.format)


class DelayedQuantizer(Quantizer):
    scale: Tensor
    history: Tensor

    def __init__(self, recipe: Recipe, role: str) -> None:
        super().__init__(recipe, role)
        # Not persistent: a state_dict holds weights only, so that it loads into any engine.
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.register_buffer("history", torch.zeros(recipe.history), persistent=False)

    @property
    def state(self) -> DelayedScale:
        return DelayedScale(self.scale, self.history)

    def forward(self, x: Tensor, learning: bool) -> Tensor:
        rounded = quantize_dequantize(x, self.scale, self.format)
        if learning:
            self.history[0] = amax(x)
            self.state.update(self.format, self.recipe.margin)
        return rounded


class BlockQuantizer(Quantizer):
    def forward(self, x: Tensor, learning: bool) -> Tensor:
        rows = FP8_BLOCK if self.role == "weight" else 1
        return quantize_fp8_blocks(x, self.format, (rows, FP8_BLOCK), power_of_two=True)

    def down_columns(self, x: Tensor, along_rows: Tensor) -> Tensor:
        # A block must lie along the sum, so that its scale factors out. Square ones lie both ways.
        if self.role == "weight":
            return along_rows
        return quantize_fp8_blocks(x, self.format, (FP8_BLOCK, 1), power_of_two=True)


QUANTIZERS: dict[str, type[Quantizer]] = {
    "none": Quantizer,
    "current": CurrentQuantizer,
    "delayed": DelayedQuantizer,
    "block": BlockQuantizer,
}

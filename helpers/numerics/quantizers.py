"""What a recipe does to one operand of a linear layer: its input, weight or output gradient."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from helpers.numerics import microscaling
from helpers.numerics.compiled import run_compiled
from helpers.numerics.formats import Format, get_format, round_to
from helpers.numerics.recipes import Recipe
from helpers.numerics.scaling import (
    FP8_BLOCK,
    DelayedScale,
    amax,
    block_amax,
    current_scale,
    nan_if_bad,
    per_block,
    quantize_dequantize,
    quantize_fp8_blocks,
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
        if self.format.bits > 8:  # it overflows to infinity, and loss scaling relies on seeing that
            return round_to(x, self.format.name, saturate=False)
        return round_to(x, self.format.name).masked_fill_(x.isinf(), torch.nan)

    def down_columns(self, x: Tensor, along_rows: Tensor) -> Tensor:
        """`x` for a matmul that sums down its columns. With one scale, that is the same tensor."""
        return along_rows

    def in_blocks(
        self, x: Tensor, shape: tuple[int, int], quantize: Callable[..., Tensor], *settings: object
    ) -> Tensor:
        if self.recipe.compiled:
            return per_block(x, shape, lambda cut: run_compiled(quantize, cut, *settings))
        return per_block(x, shape, lambda cut: quantize(cut, *settings))

    def extra_repr(self) -> str:
        return self.format.name


def with_one_scale(cut: Tensor, fmt: Format) -> Tensor:
    return quantize_dequantize(cut, current_scale(block_amax(cut).amax(), fmt), fmt)


class CurrentQuantizer(Quantizer):
    def forward(self, x: Tensor, learning: bool) -> Tensor:
        if self.recipe.compiled:  # the blocks share one scale: they only give the kernel its shape
            return self.in_blocks(x, (1, 16), with_one_scale, self.format)
        return quantize_dequantize(x, current_scale(amax(x), self.format), self.format)


class DelayedQuantizer(Quantizer):
    scale: Tensor
    history: Tensor
    held = False  # whether the step stays open until `end_step`. Otherwise each cast ends one.

    def __init__(self, recipe: Recipe, role: str) -> None:
        super().__init__(recipe, role)
        # Not persistent: a state_dict holds weights only, so that it loads into any engine.
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.register_buffer("history", torch.zeros(recipe.history), persistent=False)

    @property
    def state(self) -> DelayedScale:
        return DelayedScale(self.scale, self.history)

    def forward(self, x: Tensor, learning: bool) -> Tensor:
        largest = amax(x)
        rounded = quantize_dequantize(x, nan_if_bad(self.scale, largest), self.format)
        if learning:
            self.history[0].clamp_(min=largest.nan_to_num(0.0, 0.0))
            if not self.held:
                self.end_step()
        return rounded

    def end_step(self) -> None:
        self.state.update(self.format, self.recipe.margin)
        self.held = False


class BlockQuantizer(Quantizer):
    def forward(self, x: Tensor, learning: bool) -> Tensor:
        rows = FP8_BLOCK if self.role == "weight" else 1
        return quantize_fp8_blocks(x, self.format, (rows, FP8_BLOCK), power_of_two=True)

    def down_columns(self, x: Tensor, along_rows: Tensor) -> Tensor:
        # A block must lie along the sum, so that its scale factors out. Square ones lie both ways.
        if self.role == "weight":
            return along_rows
        return quantize_fp8_blocks(x, self.format, (FP8_BLOCK, 1), power_of_two=True)


class SmallBlockQuantizer(Quantizer):
    """MX and NVFP4, with whichever remedies the recipe has for this operand."""

    rotation: Tensor

    def __init__(self, recipe: Recipe, role: str) -> None:
        super().__init__(recipe, role)
        self.size = microscaling.MX_BLOCK if recipe.scaling == "mx" else microscaling.NVFP4_BLOCK
        self.square = recipe.square and role == "weight"
        self.stochastic = recipe.stochastic and role == "grad"
        self.hadamard = recipe.hadamard and role != "weight"
        if self.hadamard:
            self.register_buffer(
                "rotation", microscaling.hadamard_matrix(self.size), persistent=False
            )

    def forward(self, x: Tensor, learning: bool) -> Tensor:
        return self.quantize(x, (self.size if self.square else 1, self.size))

    def down_columns(self, x: Tensor, along_rows: Tensor) -> Tensor:
        if self.square:
            return along_rows
        if self.hadamard:  # never undone: the input's and the gradient's cancel in their product
            x = microscaling.rotate_columns(x, self.rotation)
        return self.quantize(x, (self.size, 1))

    def quantize(self, x: Tensor, shape: tuple[int, int]) -> Tensor:
        if self.recipe.scaling == "nvfp4":
            return self.in_blocks(x, shape, microscaling.quantize_nvfp4, self.stochastic)
        settings = self.format, self.recipe.rule, self.stochastic
        return self.in_blocks(x, shape, microscaling.quantize_mx, *settings)


QUANTIZERS: dict[str, type[Quantizer]] = {
    "none": Quantizer,
    "current": CurrentQuantizer,
    "delayed": DelayedQuantizer,
    "block": BlockQuantizer,
    "mx": SmallBlockQuantizer,
    "nvfp4": SmallBlockQuantizer,
}

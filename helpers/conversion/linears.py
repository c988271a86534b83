"""A drop-in linear layer: the user's own module, with its matmuls done in low precision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.conversion.mixins import Fp8Module, is_active, mix_in, mixed_class, plain_forward
from helpers.engines.emulated import rounded_linear
from helpers.errors import SettingError
from helpers.hardware.choice import choose
from helpers.llama import on_tensor_cores
from helpers.numerics.quantizers import QUANTIZERS, ROLES, DelayedQuantizer
from helpers.numerics.recipes import Recipe
from helpers.numerics.scaling import amax, dither, dither_shift, scale_for

# FP8 kernels take sizes in multiples of 16, and block scaling's in whole blocks.
ROW_MULTIPLES = {"block": 128, "mx": 32, "nvfp4": 64}


def conv1d_class(module: nn.Module) -> Any:
    """transformers' `Conv1D`, if this is one. Found by name: transformers may be absent."""
    kinds = type(module).__mro__
    return next(
        (k for k in kinds if k.__name__ == "Conv1D" and "transformers" in k.__module__), None
    )


def matrix(layer: Any) -> Tensor:
    """The weight as [outputs, inputs]. `Conv1D` stores it the other way round."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def compute_dtype(x: Tensor) -> torch.dtype:
    mixed = torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if mixed else x.dtype


class SeededQuantizer(DelayedQuantizer):
    """Takes its first scale from the tensor: a scale of 1 would flush the first gradients."""

    started = False

    def forward(self, x: Tensor, learning: bool) -> Tensor:
        if not self.started:
            self.scale.copy_(scale_for(amax(x), self.format, self.recipe.margin))
        return super().forward(x, learning)

    def end_step(self) -> None:
        self.started = self.started or bool(self.history[0])
        super().end_step()


def make_casts(recipe: Recipe) -> nn.ModuleDict:
    seeded = recipe.scaling == "delayed" and recipe.prime
    quantizer = SeededQuantizer if seeded else QUANTIZERS[recipe.scaling]
    with torch.device("cpu"):  # real, even for a model that is being built on "meta"
        return nn.ModuleDict({role: quantizer(recipe, role) for role in ROLES})


class Converted(Fp8Module):
    """Each row of the weight is divided by a factor before it is rounded: see `dither`.

    That row's output is then multiplied by the same factor.
    """

    prefix = "Converted"
    # The casts stay in FP32 under `.half()`.
    attributes = (*Fp8Module.attributes, "recipe", "casts", "octaves")
    weight: Tensor
    bias: Tensor | None
    recipe: Recipe
    casts: nn.ModuleDict
    octaves = 0.0  # the factors lie between 1 and 2**octaves

    def forward(self, input: Tensor) -> Tensor:
        if not is_active(self, Converted):
            return plain_forward(self, input)
        weight = matrix(self)
        outputs, inputs = weight.shape
        if input.shape[-1:] != (inputs,) or input.is_nested:
            raise SettingError(f"{self} was given {list(input.shape)}. End it in {inputs} values.")
        if not input.numel() or input.is_meta:
            return F.linear(input, weight.to(input.dtype), self.bias)
        dtype, rows = compute_dtype(input), input.reshape(-1, inputs)
        factors = dither(weight, dither_shift([weight])) ** self.octaves
        if on_tensor_cores(self.engine, input):
            out = self.with_kernels(rows, weight / factors, factors, dtype)
        else:
            out = rounded_linear(rows, weight / factors, None, self.casts, self.recipe) * factors.T
        out = out if self.bias is None else out + self.bias.to(out.dtype)
        return out.to(dtype).view(*input.shape[:-1], outputs)

    def with_kernels(
        self, rows: Tensor, weight: Tensor, factors: Tensor, dtype: torch.dtype
    ) -> Tensor:
        if self.engine == "te":
            from helpers.engines.te_linear import linear
        else:
            from helpers.engines.native_linear import linear

        # Rows of zeros change no amax and add nothing to a gradient.
        spare = -len(rows) % ROW_MULTIPLES.get(self.recipe.scaling, 16)
        padded = F.pad(rows, (0, 0, 0, spare)) if spare else rows
        with torch.cuda.device(rows.device):
            out = linear(padded, weight.contiguous(), factors, self.recipe, dtype)
        return out[: len(rows)] if spare else out

    def best_engine(self) -> str:
        return choose(self.recipe.precision, recipe=self.recipe, target="linear").engine

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        place_casts(self)
        return self

    def __repr__(self) -> str:
        outputs, inputs = matrix(self).shape
        formats = f"{self.recipe.forward}/{self.recipe.gradient}"
        how = f"{formats}, scaling={self.recipe.scaling}, engine={self.engine}"
        return f"{type(self).__name__}({inputs} -> {outputs}, {how})"


def blank(original: type) -> nn.Module:
    """The first release's pickles call this to make each converted layer."""
    return object.__new__(mixed_class(original, Converted))


def place_casts(layer: Converted) -> None:
    if not layer.weight.is_meta:
        layer.casts.to(layer.weight.device)


def switch(
    layer: Any, recipe: Recipe, mixin: type[Converted] = Converted, **engine: object
) -> None:
    """`engine` holds the attributes of an `Fp8Module`."""
    # Four bits have no range to spare, and a delayed scale cannot follow large jumps.
    narrow = recipe.precision != "fp8" or recipe.scaling == "delayed"
    octaves = 0.0 if recipe.scaling == "none" else 1 / 16 if narrow else 1.0
    mix_in(layer, mixin, recipe=recipe, casts=make_casts(recipe), octaves=octaves, **engine)
    place_casts(layer)

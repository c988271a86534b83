"""A recipe says how the operands of a low-precision matmul are scaled and rounded."""

from dataclasses import dataclass

from helpers.errors import SettingError, at_least, one_of
from helpers.formats import FORMATS

SCALINGS = ("delayed", "current", "block", "none")


@dataclass(frozen=True)
class Recipe:
    """The default is Transformer Engine's `DelayedScaling` with `Format.HYBRID`.

    scaling: "delayed" takes each tensor's scale from its last `history` steps; "current" from the
        tensor itself; "block" gives a power-of-two scale to every 1 x 128 values (128 x 128 in
        weights); "none" rounds without scaling.
    forward, gradient: the format of inputs and weights, and of gradients.
    margin: powers of two of headroom above the remembered amax (delayed scaling).
    prime: measure each tensor before the first step, so that no scale starts at 1.
    """

    scaling: str = "delayed"
    forward: str = "e4m3"
    gradient: str = "e5m2"
    margin: int = 0
    history: int = 16
    prime: bool = True

    def __post_init__(self) -> None:
        one_of("scaling", self.scaling, SCALINGS)
        one_of("forward format", self.forward, FORMATS)
        one_of("gradient format", self.gradient, FORMATS)
        at_least("margin", self.margin, 0)
        at_least("history", self.history, 1)
        if self.margin and self.scaling != "delayed":
            raise SettingError("Only delayed scaling has a margin. Leave margin at 0.")

    @property
    def needs_emulation(self) -> bool:
        """Whether this is a recipe for experiments, which the GPU engines do not offer."""
        formats = self.forward == "e4m3" and self.gradient in ("e4m3", "e5m2")
        return self.scaling == "none" or not formats


RECIPES = {
    "delayed": Recipe(),
    "current": Recipe("current"),
    # Small blocks need little range, so gradients can have E4M3's extra bit, as in TE.
    "block": Recipe("block", gradient="e4m3"),
}


def get_recipe(recipe: str | Recipe | None, precision: str) -> Recipe:
    """The recipe that was asked for, or the precision's own."""
    if precision in ("fp32", "bf16", "fp16"):
        plain = Recipe("none", precision, precision)
        if recipe not in (None, plain):
            raise SettingError(f"{precision} takes no recipe. Drop it, or use precision='fp8'.")
        return plain
    if isinstance(recipe, Recipe):
        return recipe
    return RECIPES[one_of("recipe", "delayed" if recipe is None else recipe, RECIPES)]

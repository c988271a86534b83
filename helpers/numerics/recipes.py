"""A recipe says how the operands of a low-precision matmul are scaled and rounded."""

from dataclasses import dataclass

from helpers.errors import SettingError, at_least, one_of
from helpers.numerics.formats import FORMATS
from helpers.numerics.microscaling import MX_RULES

SCALINGS = ("delayed", "current", "block", "mx", "nvfp4", "none")
PLAIN_PRECISIONS = ("fp32", "bf16", "fp16")  # these need no recipe
FP4_PRECISIONS = ("nvfp4", "mxfp4", "fp4")  # "fp4" is E2M1 under any other scaling


@dataclass(frozen=True)
class Recipe:
    """The default is TE's `DelayedScaling` with `Format.HYBRID`, but primed, and with a history of
    16 steps where TE's has 1,024.

    scaling: "delayed" takes each tensor's scale from its last `history` steps; "current" from the
        tensor itself; "block" gives a power-of-two scale to every 1 x 128 values (128 x 128 in
        weights); "mx" a power of two to every 32; "nvfp4" an E4M3 scale to every 16; "none"
        rounds without scaling.
    forward, gradient: the format of inputs and weights, and of gradients.
    margin: powers of two of headroom above the remembered amax (delayed scaling).
    prime: measure each tensor before the first step, so that no scale starts at 1.
    rule: how "mx" picks a scale: "up", as TE does, or "ocp", which can clip.

    The remedies that four bits need, for "mx" and "nvfp4" scaling. `RECIPES["nvfp4"]` has them
    all, and `dataclasses.replace` takes one away:
    stochastic: round gradients up or down at random, so that they are right on average.
    hadamard: rotate both operands of the weight gradient's matmul, to spread their outliers.
    square: give weights square blocks, so that forward and backward see the same weights.
    bf16_share: the share of a GPT's blocks, counted from the last, that stay in BF16. It is
        rounded to whole blocks: 0.15 is one of 6, and none of 2.

    compiled: compile the quantizers, which is several times faster on a GPU with BF16. Activations
        and rounded operands are then held in BF16, not FP32, which moves each by up to 0.4%.
    """

    scaling: str = "delayed"
    forward: str = "e4m3"
    gradient: str = "e5m2"
    margin: int = 0
    history: int = 16
    prime: bool = True
    rule: str = "up"
    stochastic: bool = False
    hadamard: bool = False
    square: bool = False
    bf16_share: float = 0.0
    compiled: bool = False

    def __post_init__(self) -> None:
        one_of("scaling", self.scaling, SCALINGS)
        one_of("forward format", self.forward, FORMATS)
        one_of("gradient format", self.gradient, FORMATS)
        at_least("margin", self.margin, 0, up_to=64)
        at_least("history", self.history, 1, up_to=100_000)
        if self.margin and self.scaling != "delayed":
            raise SettingError("Only delayed scaling has a margin. Leave margin at 0.")
        if one_of("rule", self.rule, MX_RULES) != "up" and self.scaling != "mx":
            raise SettingError("Only 'mx' scaling has a rule. Leave rule out.")
        if self.scaling == "nvfp4" and {self.forward, self.gradient} != {"e2m1"}:
            raise SettingError("NVFP4 holds E2M1. Start from RECIPES['nvfp4'].")
        if not isinstance(self.bf16_share, int | float) or not 0 <= self.bf16_share < 1:
            raise SettingError(f"bf16_share is {self.bf16_share!r}. Give 0 to below 1.")
        if self.scaling not in ("mx", "nvfp4"):
            if self.stochastic or self.hadamard or self.square or self.bf16_share:
                raise SettingError("The FP4 remedies need scaling='mx' or 'nvfp4'. Leave them out.")
            if self.compiled and self.scaling != "current":
                raise SettingError("compiled needs 'current', 'mx' or 'nvfp4' scaling. Drop it.")

    def __setstate__(self, state: dict[str, object]) -> None:
        """In the first release's pickles, `compiled` is called `fast`."""
        vars(self).update({"compiled" if key == "fast" else key: state[key] for key in state})

    @property
    def precision(self) -> str:
        """The precision that a low-precision recipe is trained under, and labelled with."""
        if self.forward != "e2m1":
            return "fp8"
        return {"nvfp4": "nvfp4", "mx": "mxfp4"}.get(self.scaling, "fp4")

    def keeps_in_bf16(self, index: int, layers: int) -> bool:
        """Whether this block of a GPT is spared. The first never is."""
        return index >= max(layers - round(self.bf16_share * layers), 1)

    @property
    def needs_emulation(self) -> bool:
        """Whether this is a recipe for experiments, which the GPU engines do not offer."""
        if self.scaling == "nvfp4" or self.compiled:
            return self.compiled
        if self.stochastic or self.hadamard or self.square or self.rule != "up":
            return True
        formats = self.forward == "e4m3" and self.gradient in ("e4m3", "e5m2")
        return self.scaling == "none" or not formats


def fp4_with_remedies(scaling: str) -> Recipe:
    return Recipe(
        scaling, "e2m1", "e2m1", stochastic=True, hadamard=True, square=True, bf16_share=0.15
    )


RECIPES = {
    "delayed": Recipe(),
    "current": Recipe("current"),
    # Small blocks need little range, so gradients can have E4M3's extra bit, as in TE.
    "block": Recipe("block", gradient="e4m3"),
    "mxfp8": Recipe("mx", gradient="e4m3"),
    "nvfp4": fp4_with_remedies("nvfp4"),
    "mxfp4": fp4_with_remedies("mx"),
    "naive-fp4": Recipe("current", "e2m1", "e2m1"),  # here to be seen failing
}


def get_recipe(recipe: str | Recipe | None, precision: str) -> Recipe:
    """The recipe that was asked for, or the precision's own."""
    if precision in PLAIN_PRECISIONS:
        plain = Recipe("none", precision, precision)
        if recipe not in (None, plain):
            raise SettingError(f"{precision} takes no recipe. Drop it, or use precision='fp8'.")
        return plain
    if isinstance(recipe, Recipe):
        return recipe
    if recipe is None and precision == "fp4":
        raise SettingError("fp4 names no scaling. Use precision='nvfp4', or recipe='naive-fp4'.")
    default = precision if precision in FP4_PRECISIONS else "delayed"
    return RECIPES[one_of("recipe", default if recipe is None else recipe, RECIPES)]


def check_precision(recipe: Recipe, precision: str) -> None:
    """Refuse a recipe whose results would be labelled with another precision."""
    if precision not in (recipe.precision, *PLAIN_PRECISIONS):
        raise SettingError(
            f"The recipe is for {recipe.precision}, not {precision}. "
            f"Use precision={recipe.precision!r}."
        )

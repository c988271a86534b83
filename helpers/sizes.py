"""The shapes of the course's GPTs, each with the training settings that suit it."""

from dataclasses import asdict, dataclass, fields, replace

from helpers.errors import SettingError, as_float, at_least, one_of, positive

VOCABULARY = 256  # a token is one UTF-8 byte
LARGEST_FIELD = 2**62  # torch counts in 64 bits


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    context: int
    batch: int
    lr: float = 3e-4
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("width", "layers", "heads", "context", "batch"):
            value = at_least(name, getattr(self, name), 1, up_to=LARGEST_FIELD)
            object.__setattr__(self, name, value)
        object.__setattr__(self, "lr", positive("lr", self.lr))
        object.__setattr__(self, "dropout", as_float("dropout", self.dropout))
        if self.width % 16:
            raise SettingError(
                f"FP8 matmuls cannot take a width of {self.width}. "
                f"Use a multiple of 16, such as {self.width + -self.width % 16}."
            )
        if self.width % (8 * self.heads):
            raise SettingError(
                f"A width of {self.width} does not split into {self.heads} heads. "
                "Choose them so that width / heads is a multiple of 8."
            )
        if not 0 <= self.dropout < 1:
            raise SettingError(f"dropout is {self.dropout!r}. Give a value from 0 to below 1.")

    @property
    def tokens(self) -> int:
        """Tokens in one training step."""
        return self.batch * self.context

    @property
    def weights(self) -> int:
        """How many weights the GPT has, in its blocks, its embeddings and its last norm."""
        block = 12 * self.width**2 + 4 * self.width
        return self.layers * block + (VOCABULARY + self.context + 2) * self.width

    @property
    def name(self) -> str:
        """The preset with this shape, or else the shape itself."""
        for name, preset in SIZES.items():
            if replace(preset, lr=self.lr, dropout=self.dropout) == self:
                return name
        return f"width {self.width}, {self.layers} layers, {self.batch} x {self.context} tokens"


SIZES = {
    "tiny": Size(width=96, layers=2, heads=3, context=32, batch=32, lr=1e-3),
    "mini": Size(width=384, layers=6, heads=6, context=256, batch=64, lr=1e-3, dropout=0.2),
    "small": Size(width=768, layers=12, heads=12, context=1024, batch=16),
    "wide": Size(width=2048, layers=8, heads=16, context=1024, batch=16),
    "xl": Size(width=4096, layers=4, heads=32, context=2048, batch=8),
}


def get_size(size: str | Size, **changes: float) -> Size:
    """A preset, with any of its fields changed: `get_size("mini", batch=32)`."""
    for name in changes:
        one_of("size field", name, [field.name for field in fields(Size)])
    preset = size if isinstance(size, Size) else SIZES[one_of("size", size, SIZES)]
    values = asdict(preset)
    values.update(changes)
    return Size(**values)

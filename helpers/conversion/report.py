"""What `convert` did to each layer, and why."""

import re
import textwrap
from dataclasses import dataclass

from helpers.hardware.choice import Choice
from helpers.numerics.recipes import Recipe


@dataclass(frozen=True)
class Layer:
    name: str
    inputs: int
    outputs: int
    converted: bool
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """Every linear layer of a model: converted or left, and why."""

    choice: Choice
    recipe: Recipe
    layers: tuple[Layer, ...]
    fusions: tuple[tuple[str, str], ...] = ()  # with fuse=True: a name, and why it is not fused

    @property
    def engine(self) -> str:
        return self.choice.engine

    @property
    def converted(self) -> list[str]:
        return [layer.name for layer in self.layers if layer.converted]

    @property
    def left(self) -> dict[str, str]:
        return {layer.name: layer.reason for layer in self.layers if not layer.converted}

    @property
    def fused(self) -> list[str]:
        """The decoder layers that were fused."""
        return [name for name, obstacle in self.fusions if not obstacle]

    @property
    def unfused(self) -> dict[str, str]:
        """What `fuse=True` could not fuse, and why."""
        return {name: obstacle for name, obstacle in self.fusions if obstacle}

    def __repr__(self) -> str:
        count = f"Converted {len(self.converted)} of {len(self.layers)} linear layers"
        fused = f", and fused {len(self.fused)} decoder layers" if self.fusions else ""
        rows = [("not fused", name, why) for name, why in self.unfused.items()]
        for layer in sorted(self.layers, key=lambda layer: not layer.converted):
            rows.append(("converted" if layer.converted else "left", layer.name, layer.reason))
        # Layers that differ only in a block's number share a line.
        groups: dict[tuple[str, str, str], list[str]] = {}
        for outcome, name, reason in rows:
            number = r"(?<![^.])\d+(?=\.|$)" if outcome == "not fused" else r"(?<![^.])\d+(?=\.)"
            groups.setdefault((outcome, re.sub(number, "*", name), reason), []).append(name)
        lines = [textwrap.fill(str(self.choice), 100), f"{count}{fused}."]
        for (outcome, pattern, reason), names in groups.items():
            name = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "(the model)"
            lines.append(f"  {outcome:<10}{name}: {reason}")
        return "\n".join(lines)

"""Boxes and arrows, for drawings of a mechanism. A unit is an inch, and y grows downwards.

A drawing has its own white background, so it reads the same in a light and in a dark theme.
"""

import matplotlib.pyplot as plt
from matplotlib.colors import to_rgba
from matplotlib.patches import Rectangle

from helpers.plots import COLORS

Point = tuple[float, float]


class Sketch:
    def __init__(self, width: float, height: float, title: str) -> None:
        _, self.axes = plt.subplots(figsize=(width, height + 0.35))
        self.axes.set(xlim=(0, width), ylim=(height, 0), title=title)
        self.axes.axis("off")

    def box(self, at: Point, size: Point, text: str = "", precision: str = "") -> None:
        """`at` is its centre. It has its precision's colour, or else is grey."""
        color, corner = COLORS.get(precision, "#999999"), (at[0] - size[0] / 2, at[1] - size[1] / 2)
        self.axes.add_patch(Rectangle(corner, *size, fc=to_rgba(color, 0.2), ec=color, lw=1.5))
        self.text(at, text)

    def text(self, at: Point, text: str, **style: object) -> None:
        self.axes.text(*at, text, ha="center", va="center").set(**style)

    def arrow(self, start: Point, end: Point, **style: object) -> None:
        line = {"arrowstyle": "-|>", "color": "black", "shrinkA": 0, "shrinkB": 0}
        self.axes.annotate("", end, start, arrowprops=line | style)

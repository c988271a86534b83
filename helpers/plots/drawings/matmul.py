"""Drawings of an FP8 matmul: its three uses, and its tiles."""

from itertools import product

import matplotlib.pyplot as plt

from helpers.plots.sketch import Sketch

_SIDES = {"tokens": 1.4, "in": 0.55, "out": 0.95}
# Each matmul's two operands and its result, as (name, rows, columns, format).
_GEMMS = {
    "fprop": [
        ("$x$", "tokens", "in", "e4m3"),
        ("$w^T$", "in", "out", "e4m3"),
        ("$y$", "tokens", "out", "bf16"),
    ],
    "dgrad": [
        ("$g$", "tokens", "out", "e5m2"),
        ("$w$", "out", "in", "e4m3"),
        ("grad\nof $x$", "tokens", "in", "bf16"),
    ],
    "wgrad": [
        ("$g^T$", "out", "tokens", "e5m2"),
        ("$x$", "tokens", "in", "e4m3"),
        ("grad\nof $w$", "out", "in", "bf16"),
    ],
}


def three_matmuls() -> None:
    """A linear layer's fprop, dgrad and wgrad, with each matrix drawn in its shape."""
    sketch = Sketch(7, 5.7, "A linear layer has three matmuls, and each sums over a different side")
    for row, (name, matrices) in enumerate(_GEMMS.items()):
        y = 1 + 1.8 * row
        sketch.text((0.05, y - 0.12), name, ha="left", weight="bold", size=12)
        sketch.text((0.05, y + 0.14), f"sums over “{matrices[0][2]}”", ha="left")
        for x, (tensor, rows, columns, fmt) in zip((2.6, 4.6, 6.3), matrices, strict=True):
            high, wide = _SIDES[rows], _SIDES[columns]
            sketch.box((x, y), (wide, high), f"{tensor}\n{fmt.upper()}", fmt)
            sketch.text((x, y - high / 2 - 0.11), columns, size=9)
            sketch.text((x - wide / 2 - 0.11, y), rows, size=9, rotation=90)
        sketch.text((3.6, y), "@", size=14)
        sketch.text((5.35, y), "=", size=14)
    key = "$x$ is the input, $w$ the weight, $y$ the output, and $g$ the gradient of $y$."
    sketch.text((0.05, 5.55), key, ha="left")
    plt.show()


def tiles() -> None:
    """One tile of a matmul's result, summed in an FP32 accumulator from pairs of FP8 tiles."""
    sketch, side = Sketch(7, 3.65, "A kernel computes the result one tile at a time"), 0.42
    matrices = [
        (0.75, "left operand", "fp8", {(1, k): str(k + 1) for k in range(3)}),
        (3.05, "right operand", "fp8", {(k, 1): str(k + 1) for k in range(3)}),
        (5.65, "result", "bf16", {(1, 1): ""}),
    ]
    for left, name, precision, used in matrices:
        sketch.text((left + side, 0.2), name, weight="bold")
        for row, column in product(range(3), repeat=2):
            at, text = (left + column * side, 0.62 + row * side), used.get((row, column))
            sketch.box(at, (side - 0.06,) * 2, text or "", "" if text is None else precision)
    sketch.text((2.32, 1.04), "@", size=14)
    sketch.text((4.95, 1.04), "=", size=14)
    sketch.arrow((0.57, 1.8), (1.77, 1.8))
    sketch.arrow((4.22, 0.44), (4.22, 1.64))
    note = "The sum runs along these two arrows. In that direction, the FP8\nvalues must be"
    sketch.text((0.57, 2.15), f"{note} adjacent in memory, and a multiple of 16 long.", ha="left")
    sketch.box(
        (1.17, 3.15), (2, 0.8), "tensor core\nmultiplies tiles 1 @ 1,\n2 @ 2, and 3 @ 3", "fp8"
    )
    sketch.box((3.6, 3.15), (1.9, 0.8), "FP32 accumulator\nadds up the\nthree products", "fp32")
    sketch.box(
        (5.95, 3.15), (1.9, 0.8), "divide by the scales,\nand write the tile\nin BF16", "bf16"
    )
    sketch.arrow((2.17, 3.15), (2.65, 3.15))
    sketch.arrow((4.55, 3.15), (5, 3.15))
    sketch.arrow((6.07, 2.75), (6.07, 1.04))
    plt.show()

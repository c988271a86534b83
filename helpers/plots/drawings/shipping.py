"""Drawings of an FP8 checkpoint: how a layer is stored, and how the folder is tested."""

import matplotlib.pyplot as plt
import numpy as np
from torch import Tensor

from helpers.plots.sketch import Sketch


def stored_layer(weight: Tensor, codes: Tensor, inverse_scale: Tensor) -> None:
    """A matrix of four columns, and the two tensors that stand for it in the file."""
    bottom = 0.45 + 0.4 * len(weight)
    sketch = Sketch(7.5, bottom + 0.55, "The file stores a weight matrix as two tensors")
    parts = [
        (0.05, 0.68, weight, "fp32", "Trained weights", "FP32, a row for each output"),
        (3.2, 0.6, codes, "fp8", "Codes", 'E4M3, one byte each\n"weight" in the file'),
        (6.15, 1.0, inverse_scale, "bf16", "Inverse scales", 'BF16, one per row\n"weight_scale"'),
    ]
    for left, width, values, precision, title, note in parts:
        for (row, column), value in np.ndenumerate(values.float().numpy()):
            at = left + (column + 0.5) * width, 0.65 + 0.4 * row
            sketch.box(at, (width, 0.4), f"{value:.3g}", precision)
        middle = left + values.shape[1] * width / 2
        sketch.text((middle, 0.25), title, weight="bold")
        sketch.text((middle, bottom + 0.1), note, va="top")
    for x, sign in (2.98, "≈"), (5.87, "×"):
        sketch.text((x, (0.45 + bottom) / 2), sign, size=16)
    plt.show()


def round_trip() -> None:
    """From a fine-tuned model to a folder, and back to a model that is compared with the first."""
    sketch = Sketch(7.5, 2.1, "Export the model, load it again, and compare the two")
    sketch.box((0.9, 0.5), (1.6, 0.65), "fine-tuned model\n(the reference)", "fp32")
    sketch.box((3.75, 0.5), (1.6, 0.65), "folder with\nFP8 weights", "fp8")
    sketch.box((6.6, 0.5), (1.6, 0.65), "shipped model", "fp8")
    for x, verb in (1.7, "export"), (4.55, "load"):
        sketch.arrow((x, 0.5), (x + 1.25, 0.5))
        sketch.text((x + 0.62, 0.35), verb)
    sketch.box((3.75, 1.65), (2.6, 0.65), "compare them on the same text:\npass, fail or unsure")
    for x, end in (0.9, 2.45), (6.6, 5.05):
        sketch.arrow((x, 0.83), (end, 1.65), connectionstyle="angle,angleA=90,angleB=0")
    sketch.text((1.7, 1.5), "predictions")
    sketch.text((5.8, 1.5), "predictions")
    plt.show()

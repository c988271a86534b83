"""How fast one large matmul runs in each format. Notebook 2 runs the same code."""

from helpers.experiments.throughput import measure

__all__ = ["measure"]

"""Ways to look at a computation: its kernels, memory, rounding errors and predictions."""

"""Export a model with real FP8 weights, and score it against its reference."""

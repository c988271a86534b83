"""Inference: serving `precisions` tried on a `pretrained` model, and their `costs` on a GPU."""

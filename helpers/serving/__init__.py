"""Serving in low precision, emulated: what it does to a model's answers, and what it costs."""

from helpers.lazy import lookup

__getattr__ = lookup(__name__)  # `helpers.serving.costs` needs no import of its own

"""Someone else's model, in FP8. Start at `converter`."""

from helpers.lazy import lookup

__getattr__ = lookup(__name__)  # old pickles name `Report` here

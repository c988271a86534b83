"""Text in, batches out. `batches.Data` is what each of the other modules returns."""

from helpers.lazy import lookup

__getattr__ = lookup(__name__)  # old pickles name `Data` here

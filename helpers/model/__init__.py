"""The course's GPT, and generating text from it. Its blocks come from `engines`."""

from helpers.lazy import lookup

__getattr__ = lookup(__name__)  # old pickles name `GPT` here

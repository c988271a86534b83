"""The errors that the course raises on purpose. Each message ends with the remedy."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral

import torch


class CourseError(Exception):
    """Something that the user can mend. The command line prints these as one line."""


class SettingError(CourseError, ValueError):
    """An argument or an input file that cannot be used."""


class CheckpointError(CourseError, ValueError):
    """A run that cannot be saved, opened or resumed."""


class UnavailableError(CourseError, RuntimeError):
    """A request that this machine cannot run."""


class NoKernelError(SettingError, UnavailableError):
    """A request that only emulation can meet, made of another engine."""


class OutOfMemoryError(CourseError, torch.OutOfMemoryError):
    """The model, or one step of it, does not fit."""


class DivergedError(CourseError, FloatingPointError):
    """The loss or the logits are no longer finite."""


def one_of(kind: str, value: object, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`, and otherwise say what the options are."""
    if not isinstance(value, str) or value not in options:
        raise SettingError(f"Unknown {kind} {value!r}. Choose one of: {', '.join(options)}.")
    return value


def at_least(name: str, value: object, lowest: int) -> None:
    """Refuse anything but a whole number from `lowest` up."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        raise SettingError(f"{name} is {value!r}. Give a whole number, {lowest} or more.")


@contextmanager
def explain_out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    """Turn any device's failure to allocate into one message."""
    try:
        yield
    except CourseError:
        raise
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has an error class of its own.
        signs = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
            raise OutOfMemoryError(f"Out of memory while {doing}. {remedy}") from None
        raise

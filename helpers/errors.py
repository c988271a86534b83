"""The errors that the course raises on purpose. Each message ends with the remedy."""

import math
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import SupportsFloat

import torch


class CourseError(Exception):
    """Something that the user can fix. The command line prints these as one line."""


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


def at_least(name: str, value: object, lowest: int, *, up_to: int | None = None) -> int:
    """A whole number from `lowest` up, as Python's own `int`: torch refuses some of NumPy's."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        quotes = ", without quotes" if isinstance(value, str) else ""
        raise SettingError(f"{name} is {value!r}. Give a whole number, {lowest} or more{quotes}.")
    if up_to is not None and int(value) > up_to:
        raise SettingError(f"{name} is too large. Give {up_to:,} or less.")
    return int(value)


def as_float(name: str, value: object) -> float:
    """Any one number, as Python's own `float`. Text is refused, as `at_least` refuses it."""
    if isinstance(value, SupportsFloat) and not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise SettingError(f"{name} is {value!r}. Give one number, without quotes.")


def positive(name: str, value: object) -> float:
    if not 0 < (number := as_float(name, value)) < math.inf:
        raise SettingError(f"{name} is {number!r}. Give a positive number, such as 1e-3.")
    return number


def as_path(name: str, value: object) -> Path:
    """`~` and `~user` are home folders, as in a shell. So `~book.txt` is only a file's name."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise SettingError(f"{name} is a {type(value).__name__}. Give a path.")
    return Path(os.path.expanduser(os.fsdecode(value)))


def printable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which `print` and Matplotlib refuse."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def check_is_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        inner = ", such as its .model" if hasattr(model, "model") else ""
        raise SettingError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module{inner}.")


@contextmanager
def explain_out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    """Turn any device's failure to allocate into one message."""
    try:
        yield
    except CourseError:
        raise
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has an error class of its own.
        signs = ("out of memory", "allocate memory", "not enough memory", "alloc_failed")
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
            raise OutOfMemoryError(f"Out of memory while {doing}. {remedy}") from None
        raise

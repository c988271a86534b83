"""Measurements that need an FP8 GPU. Each module has `measure()`, which returns plain data.

`python -m helpers record NAME` runs one, and writes helpers/recorded/NAME.json.
"""

import argparse
import importlib
import pkgutil

from helpers import recorded
from helpers.errors import UnavailableError, one_of
from helpers.hardware import detect


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(names())}")


def main(args: argparse.Namespace) -> int:
    chosen = [one_of("experiment", name, names()) for name in args.names] or names()
    if not detect().has_te_fp8:
        raise UnavailableError(
            "Recording needs Transformer Engine and an FP8 GPU. See: python -m helpers doctor"
        )
    for name in chosen:
        data = importlib.import_module(f"{__name__}.{name}").measure()
        recorded.save(data, recorded.path_of(name))
        print(f"Recorded {name}.")
    return 0

"""`python -m helpers`. Each command's module has `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import sys

from helpers.errors import CourseError


def run(program: str, commands: dict[str, tuple[str, str]], argv: list[str] | None) -> int:
    """`commands` has each command's module and summary. Returns the exit status."""
    parser = argparse.ArgumentParser(prog=program, description="The FP8 course's tools.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in commands.items():
        module = importlib.import_module(module_name)
        command = choices.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(command=module.main)
    args = parser.parse_args(argv)
    try:
        return args.command(args)
    except CourseError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 130

"""`python -m helpers`. Each command's module has `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import re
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
        print(f"error: {with_flags(str(error), args)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(with_flags(str(interrupt), args) or "Interrupted.", file=sys.stderr)
        return 130


def with_flags(message: str, args: argparse.Namespace) -> str:
    """Messages name Python's arguments. Turn those that this command has into its flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match["name"], match.groupdict().get("value") or "True"
        in_a_path = "=" in match[0] and any(match[0] in str(typed) for typed in vars(args).values())
        if name not in vars(args) or in_a_path:
            return match[0]
        shown = {"True": "", "...": name.upper()}.get(value, value.strip("'"))
        return f"--{name.replace('_', '-')} {shown}".rstrip()

    message = re.sub(r"\w+=\S+ \((--[^)]+)\)", r"\1", message)  # "resume=True (--resume)"
    message = re.sub(r"size=(?:helpers\.)?get_size\(size, ([^)]+)\)", r"\1", message)
    message = re.sub(r"^(?P<name>\w+)(?= is )", flag, message)  # "eval_every is 0"
    return re.sub(r"(?<!\S)(?P<name>\w+)=(?P<value>'[^']*'|\.\.\.|\w+)", flag, message)

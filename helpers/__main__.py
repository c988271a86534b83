"""The command line. Each command's module has `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import sys

from helpers.errors import CourseError

COMMANDS = {
    "doctor": ("commands.doctor", "say what this machine can run, and how to mend the rest"),
    "install-te": ("commands.install_te", "install Transformer Engine beside the installed torch"),
    "train": ("commands.training", "train a GPT on a text file, with checkpoints"),
    "bench": ("benchmark", "time whole training steps, and read their peak memory"),
    "record": ("experiments", "measure on an FP8 GPU, and write helpers/recorded/"),
    "report": ("commands.report", "write the recorded results into the README and the docs"),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m helpers", description="The FP8 course's tools."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        module = importlib.import_module(f"helpers.{module_name}")
        command = commands.add_parser(name, help=summary, description=summary)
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


if __name__ == "__main__":
    sys.exit(main())

"""`python -m benchmarks`, from the course's folder."""

import sys

from helpers.commands import run

COMMANDS = {
    "record": ("benchmarks.record", "measure on an FP8 GPU, and write helpers/recorded/"),
    "report": ("benchmarks.report", "write the recorded results into the README and the docs"),
}


def main(argv: list[str] | None = None) -> int:
    return run("python -m benchmarks", COMMANDS, argv)


if __name__ == "__main__":
    sys.exit(main())

"""The command line."""

import sys

from helpers.commands import run

COMMANDS = {
    "doctor": ("helpers.commands.doctor", "say what this machine can run, and how to fix the rest"),
    "install-te": ("helpers.commands.install_te", "install Transformer Engine beside torch"),
    "train": ("helpers.commands.training", "train a GPT on a text file, with checkpoints"),
    "bench": ("helpers.benchmark", "time whole training steps, and read their peak memory"),
}


def main(argv: list[str] | None = None) -> int:
    return run("python -m helpers", COMMANDS, argv)


if __name__ == "__main__":
    sys.exit(main())

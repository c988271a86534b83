"""Report what this machine can run, what the course will use, and how to fix a broken install."""

import argparse

from helpers.hardware.choice import choose
from helpers.hardware.machine import Machine, detect, report_line


def report(machine: Machine) -> str:
    """The machine's description, then what each request gets on it."""
    lines = [str(machine), ""]
    for precision in ("auto", "fp8", "bf16"):
        choice = choose(precision, machine=machine)
        outcome = f"{choice.precision} on the {choice.engine} engine. {choice.reason}"
        lines.append(report_line(f'precision="{precision}"', outcome))
    return "\n".join(lines)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The doctor has no options."""


def main(args: argparse.Namespace) -> int:
    """Exit with 1 only for a broken or too old Transformer Engine: the course runs without one."""
    machine = detect()
    print(report(machine))
    return int(machine.te.status in ("broken", "too old"))

"""Re-execute notebooks headless, in this interpreter, and store their outputs."""

import argparse
import os
import re
import sys
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from helpers.errors import SettingError

ROOT = Path(__file__).resolve().parent.parent


class _ThisInterpreter(KernelSpecManager):
    """Whatever kernel a notebook names, start this Python: an installed one may be another."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        # The kernel starts in the notebook's folder, and must import this same `helpers`.
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        return KernelSpec(argv=argv, language="python", env={"PYTHONPATH": path})


class _Manager(AsyncKernelManager):
    def _kernel_spec_manager_default(self) -> KernelSpecManager:
        return _ThisInterpreter()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: the whole course")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write here instead of in place")
    parser.add_argument(
        "--keep-going", action="store_true", help="run past failing cells; needs --out"
    )


def main(args: argparse.Namespace) -> int:
    paths = args.notebooks or sorted((ROOT / "notebooks").glob("*.ipynb"))
    if not paths:
        raise SettingError("The course's notebooks are not here. Name the ones to run.")
    if args.keep_going and args.out is None:
        raise SettingError("--keep-going stores failing cells, so it needs --out DIR.")
    notebooks = {path: _read(path) for path in paths}  # a typo should not surface minutes in
    if args.out is not None:
        if len({path.name for path in notebooks}) < len(notebooks):
            raise SettingError("Two notebooks share a name, so --out would keep only one.")
        if args.out.exists() and not args.out.is_dir():
            raise SettingError(f"--out needs a folder, and {args.out} is a file.")
        args.out.mkdir(parents=True, exist_ok=True)

    failures = 0
    for path, notebook in notebooks.items():
        start = time.monotonic()
        errors = run(notebook, path.parent, keep_going=args.keep_going)
        verdict = "FAILED" if errors else "ok"
        print(f"{path.name}: {verdict}, {time.monotonic() - start:.0f} s", *errors, sep="\n")
        sys.stdout.flush()
        target = path if args.out is None else args.out / path.name
        if not errors or target.resolve() != path.resolve():
            _write(notebook, target)
        failures += bool(errors)
    return int(failures > 0)


def run(notebook: nbformat.NotebookNode, folder: Path, keep_going: bool = False) -> list[str]:
    """Execute a notebook in a fresh kernel, replacing its outputs. Returns what went wrong."""
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":  # so that a partial run shows no stale output
            cell.outputs, cell.execution_count = [], None
    client = NotebookClient(
        notebook,
        kernel_manager_class=_Manager,
        allow_errors=keep_going,
        coalesce_streams=True,
        record_timing=False,
        store_widget_state=False,
        resources={"metadata": {"path": str(folder)}},
    )
    try:
        client.execute()
    except DeadKernelError:
        return ["The kernel died: most often it ran out of memory."]
    except CellExecutionError:
        pass  # the cell's output holds the traceback
    return [
        f"In cell [{cell.execution_count}]:\n"
        + re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(output.traceback))
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        if output.output_type == "error"
    ]


def _read(path: Path) -> nbformat.NotebookNode:
    try:
        return nbformat.read(path, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise SettingError(f"{path} is not a readable notebook: {error}") from error


def _write(notebook: nbformat.NotebookNode, target: Path) -> None:
    """Write beside the target and rename, so that an interruption cannot leave half a notebook."""
    partial = target.with_name(f".{target.name}.partial")
    nbformat.write(notebook, partial)
    partial.replace(target)

"""Turn a notebook into a chapter of the site. The notebook's own file does not change."""

import re
from pathlib import Path

import nbformat
from sphinx.application import Sphinx

from helpers import plots
from helpers.plots import explorers


def as_chapter(app: Sphinx, name: str, source: list[str]) -> None:
    if not name.startswith("notebooks/"):
        return
    notebook = nbformat.reads(source[0], 4)
    # The first code cell installs the course on Colab, and a reader of the site runs nothing.
    notebook.cells.remove(next(cell for cell in notebook.cells if cell.cell_type == "code"))
    for cell in notebook.cells:
        if cell.source.startswith("with lesson.exercise():"):
            cell.outputs = []  # its reply to an answer that nobody has written
        for output in cell.get("outputs", []):
            # An explorer measures nothing, so today's can replace the stored one.
            html = output.get("data", {}).get("text/html", "")
            if explorer := re.match(r'<div class="explorer-(\w+)"', html):
                output.data = getattr(explorers, f"{explorer[1]}_output")()
    first, last = notebook.cells[0], notebook.cells[-1]
    title, rest = first.source.split("\n", 1)
    download = f"[Download this notebook](path:{Path(name).name}.ipynb)"
    first.source = f"{title}\n\n{download}\n{rest}"
    # The theme has a Previous and a Next of its own.
    last.source = re.sub(r"(?m)^\W*(Previous|Next)\b.*\Z", "", last.source)
    source[0] = nbformat.writes(notebook)


def setup(app: Sphinx) -> None:
    plots.use_style()
    app.connect("source-read", as_chapter)

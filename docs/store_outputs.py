"""Run notebooks, and store their outputs in place. `make notebooks` calls this.

A folded solution is Markdown, so it has no output of its own. It is run after the notebook's last
cell, and what it shows goes into its cell's metadata, where the site finds it.
"""

import argparse
import copy
import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

SOLUTION = re.compile(r"<summary>Solution</summary>.*?```python\n(.*?)```", re.S)


def store(path: Path, only_solutions: bool) -> None:
    stored = nbformat.read(path, 4)
    ran, count = copy.deepcopy(stored), len(stored.cells)
    solutions = {
        index: nbformat.v4.new_code_cell(found[1])
        for index, cell in enumerate(stored.cells)
        if cell.cell_type == "markdown" and (found := SOLUTION.search(cell.source))
    }
    ran.cells += solutions.values()
    client = NotebookClient(ran, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent)
    ran.metadata.pop("widgets", None)  # with these, the site would load scripts from the network
    if not only_solutions:
        stored.cells, stored.metadata = ran.cells[:count], ran.metadata
    for index, cell in solutions.items():
        result = {"code": cell.source, "machine": machine_of(ran), "outputs": cell.outputs}
        stored.cells[index].metadata.solution = result
    nbformat.write(stored, path)


def machine_of(notebook: NotebookNode) -> str:
    texts = (out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", []))
    found = re.search(r"This notebook ran on (.*) with torch", "".join(texts))
    return found[1] if found else "an unnamed machine"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--only-solutions", action="store_true", help="keep the other outputs")
    options = parser.parse_args()
    for notebook in options.notebooks:
        print(f"Running {notebook}", flush=True)
        store(notebook, options.only_solutions)

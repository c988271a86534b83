"""A text progress bar that needs no widgets, and leaves one tidy line in a saved notebook."""

import sys

from tqdm import tqdm

LAYOUT = "{desc} |{bar:12}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


class NotebookLine:
    """A file-like object whose every write replaces one line of a cell's output."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self.handle = DisplayHandle()
        self.handle.display({"text/plain": ""}, raw=True)

    def write(self, text: str) -> None:
        if text.strip():
            self.handle.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        pass


def progress_bar(total: int, description: str, show: bool = True, initial: int = 0) -> tqdm:
    ipython = sys.modules.get("IPython")
    in_notebook = show and ipython and hasattr(ipython.get_ipython(), "kernel")
    return tqdm(
        desc=" ".join(description.splitlines()),
        total=total,
        initial=initial,
        file=NotebookLine() if in_notebook else sys.stderr,
        disable=not show,
        bar_format=LAYOUT,
        mininterval=0.5,
    )

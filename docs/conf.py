"""Sphinx settings for `make html`, which takes the project's root as its source folder."""

from sphinx.application import Sphinx

project = html_title = "FP8 training, measured"
extensions = ["myst_nb"]
root_doc = "README"
include_patterns = ["README.md", "notebooks/*.ipynb", "docs/*.md"]
nb_execution_mode = "off"
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["site.css"]

SIDEBAR = {"The course": "notebooks/*", "Look-up": "docs/*"}


def add_sidebar(app: Sphinx, name: str, source: list[str]) -> None:
    """Sphinx wants its table of contents in the first page. Here it stays out of the README."""
    if name == root_doc:
        for caption, pages in SIDEBAR.items():
            source[0] += f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n{pages}\n```\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_sidebar)

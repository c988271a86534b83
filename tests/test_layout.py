"""The folders of `helpers` import in one direction, and docs/helpers.md shows that order."""

import ast
import re
from pathlib import Path

import pytest

import helpers
from helpers._compat import MOVED

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "helpers"
# Each may import only from those before it.
ORDER = [
    *("_compat", "errors", "randomness", "sizes", "progress"),
    *("numerics", "engines", "hardware", "data", "model", "training", "conversion", "analysis"),
    *("serving", "recorded", "benchmark", "assessment", "experiments", "plots", "lesson"),
    *("commands", "__main__", "__init__"),
]
FOLDERS = [name for name in ORDER if (PACKAGE / name).is_dir()]


def imports(source):
    """Each name taken from `helpers`, inside functions too, as a path such as "data.text.read"."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "write the import in full"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = (start + alias.name for alias in node.names)
            yield from (p.removeprefix("helpers.") for p in paths if p.startswith("helpers."))


@pytest.mark.parametrize("name", ORDER)
def test_imports_point_one_way(name):
    allowed = ORDER[: ORDER.index(name) + 1]
    for path in [*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/**/*.py")]:
        for target in imports(path.read_text(encoding="utf-8")):
            assert target.split(".")[0] in allowed, f"{path.name} imports {target}"


def test_everything_has_a_place_and_few_modules_are_loose():
    loose = [path.stem for path in PACKAGE.glob("*.py")]
    assert {*loose, *(path.parent.name for path in PACKAGE.glob("*/*.py"))} == set(ORDER)
    assert len([name for name in loose if not name.startswith("__")]) <= 6
    assert not {path.stem for path in PACKAGE.rglob("*")} & set(helpers.__all__)


@pytest.mark.parametrize("name", FOLDERS)
def test_each_folder_says_what_its_job_is(name):
    assert ast.get_docstring(ast.parse((PACKAGE / name / "__init__.py").read_text("utf-8")))


def test_the_docs_draw_the_folders_in_this_order():
    page = (ROOT / "docs/helpers.md").read_text(encoding="utf-8")
    assert re.findall(r"^[│├└ ─]+(\w+)/", page, re.M) == FOLDERS


def test_the_course_itself_uses_no_released_path():
    gone = [path for path in MOVED if not (PACKAGE / path).is_dir()]
    pattern = re.compile(rf"helpers(\.| import (\w+, )*)({'|'.join(gone)})\b")
    for path in [*PACKAGE.rglob("*.py"), *ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("docs/*.md")]:
        if path.stem != "_compat":
            assert not pattern.search(path.read_text(encoding="utf-8")), path

"""The folders of `helpers` import in one direction, and docs/helpers.md shows that order."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import helpers

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "helpers"
# Each may import only from those before it.
ORDER = [
    *("lazy", "errors", "randomness", "sizes", "progress"),
    *("numerics", "engines", "hardware", "data", "model", "training"),
    *("families", "hub", "llama", "conversion", "analysis", "shipping", "serving"),
    *("recorded", "benchmark", "assessment", "experiments", "plots", "lesson"),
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
    assert len([name for name in loose if not name.startswith("__")]) <= 7
    assert not {path.stem for path in PACKAGE.rglob("*")} & set(helpers.__all__)


@pytest.mark.parametrize("name", FOLDERS)
def test_each_folder_says_what_its_job_is(name):
    assert ast.get_docstring(ast.parse((PACKAGE / name / "__init__.py").read_text("utf-8")))


def test_the_docs_draw_the_folders_in_this_order():
    page = (ROOT / "docs/helpers.md").read_text(encoding="utf-8")
    assert re.findall(r"^[│├└ ─]+(\w+)/", page, re.M) == FOLDERS


def test_the_core_knows_nothing_of_transformers_or_peft():
    for name in ORDER[: ORDER.index("families")]:
        for path in [*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/**/*.py")]:
            assert not re.search("(import|from) (transformers|peft)", path.read_text("utf-8")), path


def test_the_installed_package_needs_nothing_from_benchmarks():
    for path in PACKAGE.rglob("*.py"):
        assert not re.search("(import|from) benchmarks", path.read_text(encoding="utf-8")), path


def test_a_name_is_imported_when_it_is_first_used():
    program = """
import sys, helpers
helpers.round_to, helpers.detect, helpers.errors.CourseError, helpers.lesson
later = {"helpers.training", "helpers.conversion", "helpers.shipping", "transformers"}
assert not later & sys.modules.keys()
helpers.serving.costs.Gpu, helpers.serving.scores.score
assert all(getattr(helpers, name) for name in helpers.__all__) and "export" in dir(helpers)
assert not hasattr(helpers, "nothing") and not hasattr(helpers.model, "nothing")
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)

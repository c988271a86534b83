"""`make setup` on a stand-in course, with a real environment, and the hosted CI's versions."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
needs_make = pytest.mark.skipif(
    os.name != "posix" or not shutil.which("make"), reason="needs make and a POSIX shell"
)
# Stands in for `pip install -e .`, which needs a network: it notes the folder, as pip does.
PIP = """
import os, sysconfig
with open(sysconfig.get_path("purelib") + "/course.pth", "w", encoding="utf-8") as file:
    file.write(os.getcwd())
"""


def run(*command, cwd, **variables):
    env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)


def make(folder, *arguments, **variables):
    return run("make", f"PYTHON={sys.executable}", *arguments, cwd=folder, **variables)


@pytest.fixture
def course(tmp_path):
    folder = tmp_path.resolve() / "course"
    folder.mkdir()
    shutil.copy(ROOT / "Makefile", folder)
    for name in ("pyproject.toml", "requirements.txt", "helpers.py"):
        (folder / name).touch()
    return folder


@pytest.fixture
def installed(course):
    venv = course / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    Path(sysconfig.get_path("purelib", "venv", {"base": venv}), "pip.py").write_text(PIP)
    (venv / "bin/pip").touch(0o755)
    assert make(course, "setup").returncode == 0
    return course


@needs_make
@pytest.mark.parametrize("move", [shutil.move, lambda a, b: shutil.copytree(a, b, symlinks=True)])
def test_make_keeps_the_environment_of_a_moved_or_copied_course(installed, move):
    (installed / ".venv/bin/ninja").write_bytes(b"\x7fELF\xff")
    folder = installed
    for name in ("FP8 course (new)", "renamed"):
        assert make(folder, "--question", "setup").returncode == 0
        folder = Path(move(folder, folder.with_name(name)))
        result = make(folder, "setup")
        assert result.returncode == 0 and "The course has moved" in result.stdout
        venv, find = folder / ".venv", "import helpers; print(helpers.__file__)"
        found = run(venv / "bin/python", "-c", find, cwd="/").stdout
        assert found == f"{folder}/helpers.py\n"
        assert (venv / "bin/ninja").read_bytes() == b"\x7fELF\xff"
    again = make(folder, "--always-make", "setup")
    assert again.returncode == 0 and "has moved" not in again.stdout


@needs_make
def test_an_intel_mac_is_told_why_before_anything_is_built(course):
    pretend = "import platform as p; p.system, p.machine = lambda: 'Darwin', lambda: 'x86_64'"
    (course / "sitecustomize.py").write_text(pretend)
    result = make(course, "setup", PYTHONPATH=str(course))
    assert result.returncode and "Intel Macs" in result.stdout
    assert not (course / ".venv").exists()


@needs_make
def test_the_slow_notebook_check_has_a_target(course):
    assert "pytest tests/rerun_notebooks.py" in make(course, "--dry-run", "test-reruns").stdout


@needs_make
def test_the_browser_tests_get_a_built_site_and_the_hosted_ci_runs_them(course):
    steps = make(course, "--dry-run", "test-site").stdout
    assert steps.index("sphinx") < steps.index(".[browser]") < steps.index("pytest tests/browser")
    assert "run: make test-site" in (ROOT / ".github/workflows/ci.yml").read_text("utf-8")


def test_the_hosted_ci_tries_the_oldest_torch_allowed_and_the_newest():
    oldest = re.search(r'"torch>=([\d.]+),<', (ROOT / "pyproject.toml").read_text("utf-8"))[1]
    workflow = (ROOT / ".github/workflows/ci.yml").read_text("utf-8")
    assert re.findall(r'torch: "(.*?)"', workflow) == [f"torch=={oldest}.0", "torch"]
    assert f"needs torch {oldest}," in (ROOT / "Makefile").read_text("utf-8")

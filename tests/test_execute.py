"""`python -m helpers notebooks`, on small notebooks in a real kernel."""

import argparse
import sys

import nbformat
import pytest

from helpers import execute
from helpers.errors import SettingError


def write(path, *sources):
    stale = [nbformat.v4.new_output("stream", text="stale\n")]
    cells = [nbformat.v4.new_code_cell(source, outputs=stale) for source in sources]
    kernel = {"name": "not-installed", "display_name": "Another Python", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def command(*words):
    parser = argparse.ArgumentParser()
    execute.add_arguments(parser)
    return execute.main(parser.parse_args([str(word) for word in words]))


def outputs(path):
    cells = nbformat.read(path, 4).cells
    return [[output.get("text") or output.ename for output in cell.outputs] for cell in cells]


def test_a_failure_keeps_its_original_and_the_next_notebook_still_runs(tmp_path, capsys):
    bad = write(tmp_path / "bad.ipynb", "1 / 0")
    good = write(tmp_path / "good.ipynb", "import sys\nprint(1, flush=True)\nprint(sys.executable)")
    before = bad.read_bytes()
    assert command(bad, good) == 1
    assert bad.read_bytes() == before
    assert outputs(good) == [[f"1\n{sys.executable}\n"]]
    assert nbformat.read(good, 4).cells[0].metadata == {}
    printed = capsys.readouterr().out
    assert "bad.ipynb: FAILED" in printed and "ZeroDivisionError" in printed
    assert "good.ipynb: ok" in printed
    assert sorted(tmp_path.iterdir()) == [bad, good]


@pytest.mark.parametrize(("flags", "last"), [([], []), (["--keep-going"], ["2\n"])])
def test_out_saves_the_outputs_of_a_failed_run(tmp_path, flags, last):
    path = write(tmp_path / "bad.ipynb", "print(1)", "1 / 0", "print(2)")
    assert command(path, "--out", tmp_path / "out", *flags) == 1
    assert outputs(tmp_path / "out/bad.ipynb") == [["1\n"], ["ZeroDivisionError"], last]
    assert outputs(path) == [["stale\n"]] * 3


def test_a_dead_kernel_is_a_failure_and_out_cannot_point_at_the_original(tmp_path, capsys):
    path = write(tmp_path / "dies.ipynb", "import os; os._exit(1)")
    assert command(path, "--out", tmp_path) == 1
    assert "kernel died" in capsys.readouterr().out
    assert outputs(path) == [["stale\n"]]


def test_bad_requests_are_refused_before_anything_runs(tmp_path):
    good = write(tmp_path / "good.ipynb", "print(1)")
    (tmp_path / "text.ipynb").write_text("not JSON")
    (tmp_path / "other").mkdir()
    twin = write(tmp_path / "other/good.ipynb", "print(2)")
    for words, message in [
        ([tmp_path / "missing.ipynb"], "not a readable notebook"),
        ([tmp_path / "text.ipynb"], "not a readable notebook"),
        (["--keep-going"], "needs --out"),
        (["--out", twin], "is a file"),
        ([twin, "--out", tmp_path / "out"], "share a name"),
    ]:
        with pytest.raises(SettingError, match=message):
            command(good, *words)
    assert outputs(good) == [["stale\n"]]

"""Run every notebook and its solutions under nbval, and check how each is built."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from benchmarks.experiments import te_loop
from helpers import lesson, recorded
from helpers.analysis.claims import DIFFERS
from helpers.hardware.machine import Machine

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
CHECKED = "nbval-check-output"
EXERCISE = re.compile(r"with (lesson\.)?exercise\(\):")  # notebook 0 defines its own
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == kind]


def prose(path):
    return "\n\n".join(cell.source for cell in cells(path, "markdown"))


def solutions(path):
    folds = re.findall(r"<summary>Solution</summary>(.*?)</details>", prose(path), re.S)
    return [code for fold in folds for code in re.findall(r"```python\n(.*?)```", fold, re.S)]


def stored_solutions(path):
    return [c.metadata.solution for c in cells(path, "markdown") if "solution" in c.metadata]


def exercises(path):
    """Each is three cells in a row: a stub, its check, and its folded solution."""
    found = nbformat.read(path, 4).cells
    checks = [index for index, cell in enumerate(found) if EXERCISE.match(cell.source)]
    return [found[index - 1 : index + 2] for index in checks]


def with_answers(path):
    """Code for after the notebook's own.

    Each check must refuse a 0, name a forgotten `return`, and accept the solution.
    """
    for (stub, check, _), solution in zip(exercises(path), solutions(path), strict=True):
        yield stub.source.replace("raise NotImplementedError", "return 0")
        yield EXERCISE.sub("with __import__('pytest').raises(Exception):", check.source)
        yield stub.source.replace("raise NotImplementedError", "pass")
        yield (
            "import contextlib, io\n"
            "with contextlib.redirect_stdout(io.StringIO()) as _reply:\n"
            f"    exec({check.source!r})\n"
            "assert 'forget `return`' in _reply.getvalue(), _reply.getvalue()"
        )
        yield solution
        yield EXERCISE.sub("if True:", check.source)


def nbval(notebook, folder, false_claim="error"):
    """Run a notebook in `folder`, comparing its checked cells with the outputs stored in it."""
    nbformat.write(notebook, folder / "copy.ipynb")
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"FP8_COURSE_PROFILE": "quick", "PYTHONWARNINGS": f"{false_claim}:{DIFFERS}"}
    return subprocess.run(
        [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "-x", "copy.ipynb"],
        cwd=folder,
        env=os.environ | settings | {"PYTHONPATH": search_path},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def run_to_the_end(notebook, folder, false_claim="error"):
    result = nbval(notebook, folder, false_claim)
    assert result.returncode == 0, result.stdout + result.stderr
    # nbval turns the cells after a time-out into expected failures, so count the passes.
    count = sum(cell.cell_type == "code" for cell in notebook.cells)
    assert re.search(rf"\b{count} passed", result.stdout), result.stdout


def test_the_course_is_here():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(14))


@each_notebook
def test_ends_with_links_to_its_neighbours(path):
    place = NOTEBOOKS.index(path)
    last_line = prose(path).splitlines()[-1]
    for neighbour in {*NOTEBOOKS[max(place - 1, 0) : place + 2]} - {path}:
        assert f"]({neighbour.name})" in last_line


@each_notebook
def test_runs_with_its_solutions(path, tmp_path):
    notebook = nbformat.read(path, 4)
    notebook.cells += [new_code_cell(source) for source in with_answers(path)]
    run_to_the_end(notebook, tmp_path)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("print(2)", None),
        ("print(3)", "mismatch 'stdout'"),
        ("1 / 0", "ZeroDivisionError"),
        ("from helpers.analysis.claims import expect; expect(1 > 2, 'one wins')", DIFFERS),
    ],
    ids=["unchanged", "changed output", "failing cell", "false claim"],
)
def test_nbval_catches_a_broken_notebook(source, complaint, tmp_path):
    cell = new_code_cell(source, execution_count=1, outputs=[new_output("stream", text="2\n")])
    cell.metadata.tags = [CHECKED] if "print" in source else []
    result = nbval(new_notebook(cells=[cell]), tmp_path)
    assert result.returncode == (1 if complaint else 0), result.stdout
    assert (complaint or "1 passed") in result.stdout


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_notebooks_stores_tidy_outputs_and_spares_a_failing_notebook(tmp_path):
    def refresh(source):
        path = tmp_path / "one.ipynb"
        stale = [new_output("stream", text="stale")]
        nbformat.write(new_notebook(cells=[new_code_cell(source, outputs=stale)]), path)
        command = ["make", "--assume-old=setup", f"RUN={sys.executable} -m", f"NOTEBOOKS={path}"]
        code = subprocess.run([*command, "notebooks"], cwd=ROOT, capture_output=True).returncode
        (cell,) = cells(path, "code")
        return code == 0, [output.text for output in cell.outputs], cell.metadata

    assert refresh("print(1, flush=True); print(2)") == (True, ["1\n2\n"], {})
    assert refresh("1 / 0") == (False, ["stale"], {})


@pytest.mark.parametrize(("options", "kept"), [([], "6\n"), (["--only-solutions"], "old")])
def test_a_solution_s_output_is_stored_by_running_it(options, kept, tmp_path):
    path = tmp_path / "one.ipynb"
    code = new_code_cell("x = 6; print(x)", outputs=[new_output("stream", text="old")])
    fold = new_markdown_cell("<summary>Solution</summary>\n\n```python\nprint(x * 7)\n```")
    nbformat.write(new_notebook(cells=[code, fold]), path)
    command = [sys.executable, "docs/store_outputs.py", *options, path]
    subprocess.run(command, cwd=ROOT, check=True)
    code, fold = nbformat.read(path, 4).cells
    assert code.outputs[0].text == kept and fold.metadata.solution.outputs[0].text == "42\n"


@each_notebook
def test_each_solution_has_a_stored_output(path):
    ran = stored_solutions(path)
    assert [solution.code for solution in ran] == solutions(path), "run: make notebooks"
    assert all(solution.outputs for solution in ran)


@each_notebook
def test_is_a_lesson(path):
    opening = cells(path, "markdown")[0].source
    assert opening.startswith(f"# {int(path.name[:2])}. ")
    assert "**The question.**" in opening and "**The answer.**" in opening
    assert re.findall(r"^## (.*)", prose(path), re.M)[-2:] == ["Summary", "Exercises"]
    assert 2 <= len(solutions(path)) == prose(path).count("<summary>Solution") <= 3
    assert prose(path).count("](../docs/glossary.md)") == 1
    if path != NOTEBOOKS[0]:  # which installs nothing
        assert cells(path, "code")[0].source == cells(NOTEBOOKS[1], "code")[0].source
    for target in re.findall(r"\]\(([\w./-]+\.(?:ipynb|md|py))[#)]", prose(path)):
        assert (path.parent / target).exists(), target


@each_notebook
def test_exercises_answer_back(path):
    assert len(exercises(path)) == len(solutions(path))
    for stub, check, solution in exercises(path):
        assert "raise NotImplementedError" in stub.source
        assert "Not started yet" in check.outputs[0].text and check.metadata.jupyter.source_hidden
        claims = [n for n in ast.walk(ast.parse(check.source)) if isinstance(n, ast.Assert)]
        assert claims and all(claim.msg for claim in claims), "say what is wrong"
        assert solution.source.count("<summary>Solution") == 1
    assert all(re.search(r"print\(|table\(|draw\.", code) for code in solutions(path))


@pytest.mark.parametrize(
    ("error", "reply"),
    [
        (None, "Correct."),
        (NotImplementedError(), "Not started yet."),
        (AssertionError("It is too large."), "Not yet. It is too large."),
        (KeyError("x"), "led to KeyError"),
    ],
)
def test_what_a_check_replies(error, reply, capsys):
    with lesson.exercise():
        if error:
            raise error
    assert reply in capsys.readouterr().out


@pytest.mark.parametrize(
    ("check", "hint"),
    [
        ("float(forgot())", "forget `return`"),
        ("forgot() > 1", "forget `return`"),
        ("forgot().shape", "forget `return`"),
        ("a, b = forgot()", "forget `return`"),
        ("f'{forgot():.2f}'", "forget `return`"),
        ("assert forgot() == 6, f'You counted {forgot()}.'", "forget `return`"),
        ("error_at(64)", "'error_at' is not defined. Run every cell above"),
        ("1 + '1'", "Not yet. Your answer led to TypeError"),
    ],
)
def test_a_check_names_the_likely_slip(check, hint, capsys):
    with lesson.exercise():
        exec(check, {"forgot": lambda: None})
    assert hint in capsys.readouterr().out


@each_notebook
def test_every_figure_is_described_and_no_cell_prints_a_bare_truth(path):
    for cell in cells(path, "code"):
        for output in cell.outputs:
            if "image/png" in output.get("data", {}):
                assert len(cell.metadata.mystnb.image.alt) > 30
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            assert not re.search(r"(^|: )(True|False)$", text, re.M), cell.source


def test_the_first_cell_installs_only_the_source_that_it_is_given(monkeypatch):
    first, commands = cells(NOTEBOOKS[1], "code")[0].source, []
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    exec(first)  # the course is installed here
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="Set COURSE_SOURCE"):
        exec(first)
    exec(first.replace('COURSE_SOURCE = ""', 'COURSE_SOURCE = "course.whl"'))
    assert commands == [[sys.executable, "-m", "pip", "install", "--no-deps", "course.whl"]]


def defined_in_notebook_0(*names):
    """Run its imports, and the cells that define these names."""
    first, *rest = (cell.source for cell in cells(NOTEBOOKS[0], "code"))
    found = {}
    for source in first, *(s for s in rest if any(f"def {name}(" in s for name in names)):
        exec(source, found)
    return found


def test_notebook_0_needs_nothing_of_the_course():
    code = [cell.source for cell in cells(NOTEBOOKS[0], "code")] + solutions(NOTEBOOKS[0])
    packages = set(re.findall(r"^\s*(?:from|import) (\w+)", "\n".join(code), re.M))
    assert packages - sys.stdlib_module_names == {"torch", "matplotlib"}


@pytest.mark.parametrize("size", [1, 1e-8], ids=["large gradient", "tiny gradient"])
def test_notebook_0_s_layer_rounds_all_three_matmuls(size):
    """On an FP8 GPU, this tries the real matmul."""
    found = defined_in_notebook_0("to_fp8", "fp8_matmul")
    torch.manual_seed(0)
    layer = found["FP8Linear"](48, 96, bias=False, device=found["device"])
    x = torch.randn(2, 16, 48, device=found["device"], requires_grad=True)
    g = size * torch.randn(2, 16, 96, device=found["device"])
    outputs = layer(x), torch.nn.functional.linear(x, layer.weight)
    rounded, exact = ([y, *torch.autograd.grad(y, [x, layer.weight], g.to(y))] for y in outputs)
    for got, wanted in zip(rounded, exact, strict=True):
        assert 0.02 < (got - wanted).norm() / wanted.norm() < 0.08


@pytest.mark.parametrize(
    ("check", "reply"),
    [
        ("pass", "Correct."),
        ("assert 0, 'It is too large.'", "Not yet. It is too large."),
        ("float(None)", "forget `return`"),
        ("matmul_error()", "Run every cell above"),
    ],
)
def test_what_notebook_0_s_checks_reply(check, reply, capsys):
    with defined_in_notebook_0("exercise")["exercise"]():
        exec(check, {})
    assert reply in capsys.readouterr().out


def test_the_te_loop_was_recorded_from_today_s_cells():
    assert recorded.load("te_loop")["code"] == te_loop.digest(), "run: benchmarks record te_loop"


def test_a_te_cell_is_recorded_by_running_it_and_replayed_with_a_label(
    tmp_path, monkeypatch, capsys
):
    sources = ["x = 6; print('set-up')", 'if lesson.run_or_replay("a"):\n    print(x * 7)', "1 / 0"]
    monkeypatch.setattr(te_loop, "NOTEBOOK", tmp_path / "one.ipynb")
    nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), te_loop.NOTEBOOK)
    monkeypatch.setenv("FP8_COURSE_RECORDED", str(tmp_path))
    recorded.save(te_loop.measure(), recorded.path_of("te_loop"))

    monkeypatch.setattr(lesson, "detect", lambda: Machine("cpu", "a CPU"))
    assert not lesson.run_or_replay("a")
    label, *printed = capsys.readouterr().out.splitlines()
    assert "recorded on" in label and printed == ["42"]

    monkeypatch.setattr(Machine, "has_te_fp8", True)
    assert lesson.run_or_replay("a")
    (label,) = capsys.readouterr().out.splitlines()
    assert "measured on" in label


@each_notebook
def test_is_plain_python_with_no_way_around_nbval(path):
    for cell in cells(path, "code"):
        ast.parse(cell.source)  # refuses magics: nbval has passed a failing cell that had one
        assert not re.search("NBVAL_|PYTEST_VALIDATE", cell.source)
        assert set(cell.metadata.get("tags", [])) <= {CHECKED, "hide-input"}


@each_notebook
def test_is_stored_with_clean_outputs(path):
    code = cells(path, "code")
    # nbval compares nothing in a cell that was never run.
    counts = [cell.execution_count for cell in code]
    assert counts == list(range(1, len(code) + 1)), "run it top to bottom: make notebooks"
    checked = [cell for cell in code if CHECKED in cell.metadata.get("tags", [])]
    assert checked and all(cell.outputs for cell in checked)
    assert path.stat().st_size < 1_000_000
    assert "application/vnd.jupyter.widget" not in path.read_text(encoding="utf-8")
    texts = [prose(path), *(cell.source for cell in code)]
    ran = stored_solutions(path)
    for output in (output for cell in code + ran for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr", output
        texts += [output.get("text", ""), output.get("data", {}).get("text/plain", "")]
    local_path = r"(?<![\w.])/(?:home|root|tmp|work|Users|usr|opt)/\S*|\b[A-Z]:\\\w+"
    assert not re.findall(local_path, "\n".join(texts))

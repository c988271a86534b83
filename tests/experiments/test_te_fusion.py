import ast
import json
from pathlib import Path

import pytest
import torch

from benchmarks.experiments import fusion
from helpers.engines import plain
from helpers.numerics.recipes import get_recipe
from helpers.plots.fusion import saved_mib
from helpers.sizes import Size

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "04_te_layer_fusion.ipynb"


@pytest.fixture(scope="module")
def bench():
    torch.manual_seed(0)
    return fusion.Bench(fusion.Block(32, 2), torch.randn(4, 20, 32))


def definitions(source):
    """Top-level functions and classes, without their annotations, docstrings and imports."""
    found = {}
    for top in ast.parse(source).body:
        if isinstance(top, ast.FunctionDef | ast.ClassDef):
            for node in ast.walk(top):
                if isinstance(node, ast.arg):
                    node.annotation = None
                if isinstance(node, ast.FunctionDef):
                    body = node.body[1:] if ast.get_docstring(node) else node.body
                    node.body = [s for s in body if not isinstance(s, ast.Import | ast.ImportFrom)]
                    node.returns = None
            found[top.name] = ast.unparse(top)
    return found


def test_the_recording_runs_the_code_that_the_notebook_shows():
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    shown = definitions("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"))
    recorded = definitions(Path(fusion.__file__).read_text(encoding="utf-8"))
    for name in "fp8", "influence", *(make.__name__ for make in fusion.STEPS.values()):
        assert shown[name] == recorded[name]


def test_the_block_is_the_one_that_the_gpt_uses(bench):
    block = bench.build(plain.Block, Size(32, 1, 2, 20, 4), get_recipe(None, "fp32"))
    torch.testing.assert_close(block(bench.x), bench.output)


def test_the_bench_finds_no_error_in_the_same_block_and_some_in_another(bench):
    row = json.loads(json.dumps(bench.measure("same", bench.build(fusion.Block, 32, 2))))
    assert row["output_error"] < 1e-6 and row["gradient_error"] < 1e-6
    assert 0 < row["forward_kernels"] < len(row["kernels"])
    assert saved_mib(row) * 2**20 / bench.x.nbytes == pytest.approx(16, abs=0.3)
    other = bench.measure("one head", bench.build(fusion.Block, 32, 1))
    assert other["output_error"] > 1e-2 and other["gradient_error"] > 1e-2


def test_a_token_influences_only_the_rest_of_its_sequence(bench):
    expected = [[sequence == 2 and time >= 5 for time in range(16)] for sequence in range(4)]
    assert fusion.influence(bench.build(fusion.Block, 32, 2), bench.x) == expected

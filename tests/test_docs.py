import re
import shutil
from pathlib import Path

import ml_dtypes
import pytest

import helpers
from benchmarks import report
from helpers.__main__ import COMMANDS
from helpers.training.checkpoint import Checkpoint

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", report.PAGES)
def test_quoted_figures_are_the_recorded_ones(name):
    page = (ROOT / name).read_text(encoding="utf-8")
    assert page == report.refreshed(page), "run: python -m benchmarks report"
    altered = re.sub(r"(\| `fp8-fused` \| )\d", r"\g<1>99", page)
    assert altered != page == report.refreshed(altered)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target in re.findall(r"\](?:\(|: )(?!http)([^)#\s]+)", path.read_text(encoding="utf-8")):
        assert (path.parent / target).exists(), target


def test_every_public_name_and_command_is_listed():
    page = (ROOT / "docs/helpers.md").read_text(encoding="utf-8")
    for name in [*helpers.__all__, *COMMANDS]:
        assert re.search(rf"`(python -m helpers )?{name}\b", page), name


def test_the_readme_s_words_hold_for_the_recorded_benchmark():
    """It says that TE alone misses 30%, and that recomputation earns over half of the saving."""
    peaks = {key: row["peak_mib"] for key, row in report.benchmark().items()}
    for size in report.SIZES:
        baseline = peaks["bf16-compiled", size]
        assert peaks["fp8-te", size] > 0.7 * baseline
        assert baseline - peaks["bf16-recompute", size] > (baseline - peaks["fp8-fused", size]) / 2
    saved = [1 - peaks["fp8-fused", size] / peaks["bf16-recompute", size] for size in report.SIZES]
    assert f"FP8 saves {min(saved):.0%} to {max(saved):.0%}" in PAGES[0].read_text(encoding="utf-8")


def test_the_cheat_sheet_s_formats_are_those_of_an_independent_library():
    page = (ROOT / "docs/cheat-sheet.md").read_text(encoding="utf-8")
    dtypes = {"FP32": "float32", "BF16": "bfloat16", "FP16": "float16", "E4M3": "float8_e4m3fn"}
    for name, dtype in (dtypes | {"E5M2": "float8_e5m2", "E2M1": "float4_e2m1fn"}).items():
        info, row = ml_dtypes.finfo(dtype), re.search(rf"^\| {name} \| \d.*", page, re.M)[0]
        found = [float(number) for number in re.findall(r"(?<= )\d[\d.e-]*", row)[:5]]
        worst = 100 / (2 ** (info.nmant + 1) + 1)
        expected = [info.nexp, info.nmant, float(info.max), float(info.smallest_subnormal), worst]
        assert found == pytest.approx(expected, rel=0.03, abs=0), name


def test_the_changelog_s_code_removes_the_text_and_nothing_else(tmp_path, monkeypatch):
    old = Checkpoint.read(shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "my-run"))
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.S)[1])
    new = Checkpoint.read(tmp_path / "my-run")
    assert (new.tensors.pop("next_batch") == old.tensors.pop("next_batch")).float().mean() < 0.05
    assert all(new.tensors[name].equal(tensor) for name, tensor in old.tensors.items())
    assert (new.settings, new.state) == (old.settings, old.state)

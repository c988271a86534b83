"""What was released keeps working. The fixtures were made by the release, not by today's code."""

import importlib
import inspect
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import helpers
from helpers import _compat

FIXTURES = Path(__file__).parent / "fixtures"
# A line for each module: its path, and then its names, each with its parameters.
LINES = (FIXTURES / "released-names.txt").read_text(encoding="utf-8").splitlines()
RELEASED = {path: names for path, *names in map(str.split, LINES)}
# Inner steps of code that is gone. No released page, notebook or test used them.
WITHDRAWN = {
    "helpers.commands.report": ["TARGETS", "targets"],
    "helpers.text": ["MARKS", "CONTROLS", "looks_binary", "unmarked_encoding", "undecodable"],
}


def parameters(definition):
    """The names that may be given by position, and those that may be given by keyword only."""
    found = inspect.signature(definition).parameters.values()
    found = [each for each in found if each.name not in ("self", "cls")]
    by_position = [each.name for each in found if each.kind == each.POSITIONAL_OR_KEYWORD]
    return by_position, [each.name for each in found if each.kind == each.KEYWORD_ONLY]


@pytest.mark.parametrize("path", RELEASED)
def test_every_released_name_is_there_and_takes_its_arguments(path):
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name not in ("transformer_engine", "triton"):
            raise
        pytest.skip(f"needs {error.name}")
    for entry in RELEASED[path]:
        name, is_called, arguments = entry.removesuffix(")").partition("(")
        if name in WITHDRAWN.get(path, ()):
            continue
        definition = module
        for part in name.split("."):
            definition = getattr(definition, part)
        if not is_called or isinstance(definition, property) or arguments.startswith("ctx"):
            continue  # autograd calls its functions by position
        home = f"{definition.__module__.removeprefix('helpers.')}:{definition.__qualname__}"
        aliases = _compat.RENAMED.get(home, {})
        groups = [part.split(",") for part in arguments.split("*")]
        released = [[aliases.get(word, word) for word in group if word] for group in groups]
        by_position, by_keyword = parameters(definition)
        assert by_position[: len(released[0])] == released[0], entry
        assert set(released[-1]) <= {*by_position, *by_keyword}, entry


def test_a_released_path_gives_the_same_objects_however_it_is_reached():
    program = """
import helpers
assert helpers.recipes.Recipe is helpers.Recipe and helpers.training.train is helpers.train
import helpers.formats, helpers.engines.linears
from helpers import ladder
from helpers.schemes import *
from helpers.hardware import detect
assert (fake_quantize, detect) == (helpers.fake_quantize, helpers.detect)
assert ladder.choose("fp32").engine == "torch"
assert not hasattr(helpers, "nothing") and not hasattr(helpers.model, "nothing")
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=FIXTURES.parents[1])


def test_a_setting_changed_under_its_released_path_takes_effect(monkeypatch):
    from helpers.training import interrupt

    monkeypatch.setattr("helpers.interrupt.PATIENCE_S", 9)
    assert interrupt.PATIENCE_S == 9
    monkeypatch.undo()
    assert interrupt.PATIENCE_S == 3


def test_renamed_keywords_and_attributes_work_under_both_names():
    recipe = helpers.Recipe("current", fast=True)
    assert recipe == helpers.Recipe("current", compiled=True) == pickle.loads(pickle.dumps(recipe))
    assert recipe.fast and not replace(recipe, fast=False).compiled
    block = helpers.build_model("tiny", "fp8", "emulated").block(0)
    x = torch.randn(2, 96, device=block.qkv.weight.device)
    assert block.kept is False and block.then(block.norm1, block.qkv, x).shape == (2, 288)


def test_the_released_ways_to_choose_an_engine():
    from helpers.te_probe import TRIALS, Trial

    from helpers import conversion, ladder, model
    from helpers.hardware import Machine

    h100 = Machine("cuda", "H100", (9, 0), recipes=dict.fromkeys(TRIALS, Trial(True)))
    asked = [("fp8", "current"), ("fp8", "none"), ("bf16", "mx"), ("nvfp4", "block")]
    engines = [ladder.choose(p, scaling=scaling, machine=h100).engine for p, scaling in asked]
    assert engines == ["te", "emulated", "te", "te"]
    assert model.choose_for("auto", "auto", "naive-fp4").label.startswith("fp4 · emulated")
    choice, recipe = conversion.plan(torch.nn.Linear(16, 16), "fp8", "auto", None)
    assert (choice.engine, recipe.scaling) == ("emulated", "current")


def test_pickled_models_compute_what_they_did_and_train_on():
    saved = torch.load(FIXTURES / "converted-v1.pt", weights_only=False)
    assert saved["recipe"] == helpers.Recipe("current", compiled=True)
    for model, report, expected in saved["models"].values():
        assert report.converted == ["0"] and "Converted 1 of 2" in str(report)
        with torch.no_grad():
            torch.testing.assert_close(model(saved["x"]), expected)
        model(saved["x"]).sum().backward()
        assert model[0].weight.grad.any()
        assert type(helpers.convert(model, "fp32")[0][0]) is torch.nn.Linear
    gpt, expected = saved["gpt"]
    with torch.no_grad():
        torch.testing.assert_close(gpt(torch.arange(4)[None]), expected)
    assert len(gpt.scales()) == 2 * 4 * 3


def test_a_pickled_fused_block_keeps_its_scales():
    pytest.importorskip("triton")
    block = torch.load(FIXTURES / "fused-block-v1.pt", weights_only=False)
    assert block.scales()["qkv.weight"].scale == block.scale[1] == 2
    assert block.tops[-1] == 224 and list(block.slots()) == list(block.scales())

"""What a release pickled still opens. The fixtures were made by that release."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import helpers
from helpers.lazy import MOVED_CLASSES

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_program_that_never_imports_helpers_can_load_each_moved_class():
    names = [(module, name) for module, (_, *own) in MOVED_CLASSES.items() for name in own]
    program = f"""
import pickle
for module, name in {names}:
    assert pickle.loads(f"chelpers.{{module}}\\n{{name}}\\n.".encode()).__name__ == name
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=FIXTURES.parents[1])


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
    assert block.scales()["qkv.weight"].scale == 2 and not block._buffers
    assert block.delayed.limits[-1] == 224 and list(block.delayed.slots()) == list(block.scales())

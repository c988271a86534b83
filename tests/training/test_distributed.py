"""Two real CPU ranks on gloo, against one rank with the same global batch."""

import json

import pytest
import torch
from engine_checks import SIZE, TASK
from run_checks import LOOPBACK, ROOT, interrupt_after, output_of, torchrun, train
from safetensors.torch import load_file
from two_ranks import UNEVEN, scales

import helpers
from helpers.hardware.machine import default_device
from helpers.training.checkpoint import FILE

pytestmark = pytest.mark.skipif(
    default_device() != "cpu", reason="compares with a CPU run: set FP8_COURSE_DEVICE=cpu"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    interrupt_after(3, precision="fp32", size=UNEVEN, out=folder / "one")
    output_of(*torchrun(2), ROOT / "tests" / "two_ranks.py", folder, **LOOPBACK)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_share_each_batch_and_learn_what_one_does(ranks):
    assert [found["rows"][0] for found in ranks] == [3, 2]
    fp32, fp8 = train(precision="fp32", size=UNEVEN), train(size=SIZE)
    for found in ranks:
        assert found["fp32"] == pytest.approx([*fp32.losses, fp32.val_loss], rel=1e-5)
        assert found["fp8"] == pytest.approx(fp8.losses, rel=2e-3)


def test_every_rank_has_the_amax_of_the_whole_batch(ranks):
    assert ranks[0]["scales"] == ranks[1]["scales"]
    alone = scales(train(size=SIZE, steps=1, recipe=helpers.Recipe(margin=1)))
    shared = ranks[0]["first_scales"]
    # Nothing is rounded before this tensor. The rest differ by E5M2's rounding, but not by 2x.
    assert shared["blocks.0.qkv.input"] == pytest.approx(alone["blocks.0.qkv.input"], rel=1e-5)
    for name, (scale, *_, newest) in alone.items():
        assert [shared[name][0], shared[name][-1]] == pytest.approx([scale, newest], rel=0.2), name


def test_ctrl_c_on_one_rank_stops_both_and_they_resume_exactly(ranks, folder):
    for found in ranks:
        assert found["interrupt"].startswith("Interrupted after step 3 of 8")
        assert found["resumed"] == found["whole"]
    tensors = load_file(folder / "run" / FILE)
    assert not torch.equal(tensors["random.0.cpu"], tensors["random.1.cpu"])


def test_one_rank_writes_and_both_hear_of_an_error(ranks):
    assert ranks[0]["writes"] > 0 == ranks[1]["writes"]
    for found in ranks:
        assert "already holds a run" in found["taken"]
        assert "cannot be shared among 2 ranks" in found["small"]


def test_a_run_can_resume_on_more_ranks(ranks):
    assert ranks[0]["from_one"] == pytest.approx(ranks[0]["fp32"][:-1], rel=1e-5)


def test_the_command_runs_under_torchrun(tmp_path):
    text = tmp_path / "task.txt"
    text.write_text(TASK.text)
    flags = ["--text", text, "--precision", "fp8", "--batch", 2, "--steps", 3, "--out", tmp_path]
    output = output_of(*torchrun(2), "-m", "helpers", "train", *flags, "--resume", **LOOPBACK)
    assert output.count("Saved.") == 1 and "Warning:" not in output
    alone = train(helpers.load_text(text), size=helpers.get_size("tiny", batch=2), steps=3)
    assert helpers.load_run(tmp_path).losses == pytest.approx(alone.losses, rel=2e-3)

import json
import shutil
import signal

import pytest
import torch
from engine_checks import SIZE, TASK, assert_same_state, scale_state
from run_checks import FIXTURES, LOOPBACK, interrupt_after, output_of, torchrun, train
from safetensors.torch import load_file

import helpers
from helpers.training.checkpoint import FILE
from helpers.training.loop import least_bytes

pytestmark = pytest.mark.gpu

# Attention's backward adds in no fixed order, and a graph may pick other kernels than eager steps.
NOISE = 5e-3
LONG = {"steps": 24, "eval_every": 12}
TE = pytest.param("te", marks=pytest.mark.te)
FUSED = pytest.param("fused", marks=pytest.mark.fused)


def assert_resumes(folder, **settings):
    whole = train(**LONG, **settings, out=folder / "whole")
    part = interrupt_after(10, **LONG, **settings, out=folder / "parts")
    loaded = helpers.load_run(folder / "parts", engine=part.engine)
    assert_same_state(loaded.model, scale_state(part.model))
    resumed = train(**LONG, **settings, out=folder / "parts", resume=True)
    gap = max(abs(a / b - 1) for a, b in zip(resumed.losses, whole.losses, strict=True))
    print(f"{whole.label}: the largest relative gap after resuming is {gap:.1e}")
    assert gap < NOISE
    assert resumed.val_losses == pytest.approx(whole.val_losses, rel=NOISE)
    expected, got = (load_file(folder / name / FILE) for name in ("whole", "parts"))
    for name in "random.0.cuda", "optimizer.blocks.0.fc1.weight.step":
        assert torch.equal(got[name], expected[name]), name
    return got


@pytest.mark.parametrize("engine", [TE, FUSED])
def test_an_fp8_run_resumes_within_noise(engine, tmp_path):
    assert_resumes(tmp_path, engine=engine)


@pytest.mark.parametrize("engine", [TE, FUSED])
def test_a_finished_run_trains_further(engine, tmp_path):
    first = train(engine=engine, out=tmp_path, **LONG)
    longer = train(engine=engine, out=tmp_path, steps=48, resume=True)
    assert longer.losses[:24] == first.losses and longer.val_loss < first.val_loss


@pytest.mark.parametrize("engine", [TE, FUSED])
def test_the_memory_floor_refuses_no_run_that_fits(engine):
    size = helpers.get_size("mini", layers=2)
    run = train(engine=engine, size=size, steps=2, graph=False)
    assert least_bytes(size, run.model.choice) < run.peak_mib * 2**20


def test_an_fp16_run_resumes_with_its_loss_scale(tmp_path):
    assert_resumes(tmp_path, precision="fp16", engine="torch")


def test_the_8_bit_optimizer_resumes_from_plain_tensors(tmp_path):
    pytest.importorskip("torchao")
    tensors = assert_resumes(tmp_path, precision="bf16", engine="torch", optimizer="adamw-8bit")
    codes = tensors["optimizer.blocks.0.fc1.weight.exp_avg.codes"]
    assert codes.dtype == torch.uint8 and len(codes.unique()) > 50


@pytest.mark.te
def test_a_te_run_resumes_after_kill_9(tmp_path):
    script = (
        "import os, sys; from run_checks import train\n"
        "kill = lambda run: len(run.losses) == 15 and os.kill(os.getpid(), 9)\n"
        f"train(engine='te', out=sys.argv[1], save_every=5, on_step=kill, **{LONG})"
    )
    output_of("-c", script, tmp_path, status=-signal.SIGKILL)
    assert len(helpers.load_run(tmp_path).losses) == 10
    resumed = train(engine="te", out=tmp_path, resume=True, **LONG)
    assert resumed.losses == pytest.approx(train(engine="te", **LONG).losses, rel=NOISE)


@pytest.mark.te
@pytest.mark.fused
@pytest.mark.parametrize(("first", "second"), [("te", "fused"), ("fused", "te")])
def test_te_and_fused_share_checkpoints(first, second, tmp_path):
    settings = {"size": SIZE, **LONG}  # no dropout: each engine draws its own masks
    part = interrupt_after(12, engine=first, out=tmp_path, **settings)
    loaded = helpers.load_run(tmp_path, engine=second)
    theirs, ours = scale_state(part.model), scale_state(loaded.model)
    for name in theirs.keys() & ours.keys():
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)
    assert all(scale != 1 for scale, _ in ours.values())  # even the one that TE does not have
    assert helpers.evaluate(loaded.model, TASK) == pytest.approx(part.val_loss, rel=0.01)

    resumed = train(engine=second, out=tmp_path, resume=True, **settings)
    assert resumed.losses == pytest.approx(train(engine=first, **settings).losses, rel=0.01)
    assert resumed.trained_with == {0: part.label, 12: loaded.label}


@pytest.mark.te
def test_a_te_run_opens_and_generates_on_a_cpu(tmp_path):
    run = train(engine="te", size=SIZE, steps=60, eval_every=60, out=tmp_path)
    script = (
        "import json, sys, helpers; from engine_checks import TASK\n"
        "run = helpers.load_run(sys.argv[1])\n"
        "loss, text = helpers.evaluate(run.model, TASK), run.generate('abcdefg>', 7)\n"
        "print('RESULT', json.dumps([run.engine, run.trained_with, run.losses, loss, text]))"
    )
    output = output_of("-c", script, tmp_path, FP8_COURSE_DEVICE="cpu", OMP_NUM_THREADS="1")
    engine, trained_with, losses, loss, text = json.loads(output.split("RESULT")[1].split("\n")[0])
    assert (engine, trained_with, losses) == ("emulated", {"0": run.label}, run.losses)
    assert loss == pytest.approx(run.val_loss, rel=0.01)
    assert text.startswith("abcdefg>") and len(text) == 15 and text.isascii()


@pytest.mark.te
def test_a_cpu_run_opens_generates_and_resumes_with_te(tmp_path):
    script = (
        "import sys; from run_checks import SIZE, interrupt_after\n"
        "interrupt_after(50, size=SIZE, steps=60, eval_every=50, out=sys.argv[1])"
    )
    output_of("-c", script, tmp_path, FP8_COURSE_DEVICE="cpu", OMP_NUM_THREADS="1")
    run = helpers.load_run(tmp_path)
    assert run.engine == "te" and "emulated" in run.trained_with[0]
    assert helpers.evaluate(run.model, TASK) == pytest.approx(run.val_loss, rel=0.01)
    text = run.generate("abcdefg>", 7)
    assert text.startswith("abcdefg>") and len(text) == 15 and text.isascii()
    resumed = train(size=SIZE, steps=60, out=tmp_path, resume=True)
    assert resumed.val_loss < run.val_loss and resumed.trained_with[50] == run.label


@pytest.mark.parametrize("engine", [TE, FUSED])
def test_the_saved_fixture_opens(engine, tmp_path):
    folder = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    run = helpers.load_run(folder, engine=engine)
    assert helpers.evaluate(run.model, TASK) == pytest.approx(run.val_loss, rel=0.02)


@pytest.mark.te
def test_one_rank_on_nccl_with_te_follows_a_plain_run(tmp_path):
    text = tmp_path / "task.txt"
    text.write_text(TASK.text)
    flags = ["--text", text, "--engine", "te", "--steps", 12, "--out", tmp_path / "run"]
    output_of(*torchrun(1), "-m", "helpers", "train", *flags, "--save-every", 5, **LOOPBACK)
    parallel = helpers.load_run(tmp_path / "run")
    alone = helpers.train(helpers.load_text(text), "fp8", "te", steps=12, graph=False)
    assert parallel.trained_with == {0: alone.label}
    assert parallel.losses == pytest.approx(alone.losses, rel=NOISE)
    assert parallel.val_loss == pytest.approx(alone.val_loss, rel=NOISE)


def test_a_cuda_build_without_nccl_trains_over_gloo(tmp_path):
    script = tmp_path / "no_nccl.py"
    script.write_text(
        "import torch.distributed as dist, helpers\n"
        "from engine_checks import SIZE, TASK\n"
        "from helpers.training.distributed import process_group\n"
        "dist.is_nccl_available = lambda: False\n"
        "with process_group():\n"
        "    assert dist.get_backend() == 'gloo'\n"
        f"    helpers.train(TASK, 'fp8', 'emulated', SIZE, 6, out={str(tmp_path / 'run')!r})\n"
    )
    output_of(*torchrun(1), script, **LOOPBACK)
    alone = helpers.train(TASK, "fp8", "emulated", SIZE, 6, graph=False)
    assert helpers.load_run(tmp_path / "run").losses == pytest.approx(alone.losses, rel=NOISE)

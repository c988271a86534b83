import errno
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from engine_checks import SIZE, TASK, scale_state
from run_checks import (
    DROPOUT,
    FIXTURES,
    assert_same_run,
    interrupt_after,
    listening_for_ctrl_c,
    output_of,
    python,
    train,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import helpers
from helpers.__main__ import main
from helpers.errors import CheckpointError, DivergedError, SettingError
from helpers.hardware.machine import default_device
from helpers.training import interrupt
from helpers.training.checkpoint import FILE, VERSION, Checkpoint, rebuild
from helpers.training.saving import Store

pytestmark = pytest.mark.skipif(
    default_device() != "cpu", reason="exact only on a CPU: set FP8_COURSE_DEVICE=cpu"
)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture(autouse=True)
def nothing_held_in_memory(monkeypatch):
    monkeypatch.setattr(Store, "unsaved", {})


@pytest.fixture(scope="module")
def whole():
    return train()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    interrupt_after(3, out=folder)
    return folder


@pytest.fixture
def folder(stopped, tmp_path):
    """A folder with a run that stopped after 3 of its 8 steps."""
    return shutil.copytree(stopped, tmp_path / "my run é")


def test_a_saved_run_opens_as_it_was_without_unpickling(whole, tmp_path, monkeypatch):
    run = train(out=str(tmp_path / "a" / "b"), save_every=3, steps=np.int64(8))
    assert os.listdir(tmp_path / "a" / "b") == [FILE]
    for module, name in (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load"):
        monkeypatch.setattr(module, name, None)
    loaded = helpers.load_run(tmp_path / "a" / "b")
    assert_same_run(run, whole)
    assert_same_run(loaded, whole)
    assert (loaded.step_ms, loaded.trained_with) == (run.step_ms, {0: run.label})
    assert loaded.generate("abc", 9, 1.0) == whole.generate("abc", 9, 1.0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "fp32"},
        {"precision": "fp16"},
        {"recipe": "block"},
        {"precision": "nvfp4", "steps": 5},  # rounds at random
        {"recipe": helpers.Recipe(history=2, margin=1, prime=False), "seed": 5},
    ],
    ids=str,
)
def test_resuming_twice_reproduces_the_run_exactly(settings, tmp_path):
    interrupt_after(1, out=tmp_path, **settings)
    interrupt_after(4, out=tmp_path, resume=True, **settings)
    assert_same_run(train(out=tmp_path, resume=True, **settings), train(**settings))


def test_the_fp16_loss_scale_is_restored(tmp_path):
    interrupt_after(2, precision="fp16", out=tmp_path)
    saved = Checkpoint.read(tmp_path)
    saved.state["loss_scaler"]["scale"] = 512.0
    saved.write(tmp_path)
    train(precision="fp16", out=tmp_path, resume=True)
    scaler = Checkpoint.read(tmp_path).state["loss_scaler"]
    assert (scaler["scale"], scaler["_growth_tracker"]) == (512.0, 8)


def test_a_scale_that_the_checkpoint_lacks_is_measured(folder):
    expected = scale_state(helpers.load_run(folder).model)
    saved = Checkpoint.read(folder)
    del saved.tensors["fp8.blocks.1.fc2.input.scale"]
    del saved.tensors["fp8.blocks.1.fc2.input.history"]
    saved.write(folder)
    got = scale_state(helpers.load_run(folder).model)
    measured, lost = (state.pop("blocks.1.fc2.input")[0].item() for state in (got, expected))
    assert measured == pytest.approx(lost, rel=0.5)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("old", [False, True])
def test_a_checkpoint_holds_none_of_the_text(old, tmp_path):
    def lines_in(folder):
        content = (folder / FILE).read_bytes()
        return [line for line in TASK.text.encode().split() if line in content]

    size = replace(DROPOUT, context=16)
    if old:
        shutil.copytree(FIXTURES / "run-v1", tmp_path, dirs_exist_ok=True)
        size = helpers.load_run(tmp_path).model.size
        assert lines_in(tmp_path)
    train(size=size, steps=50 if old else 1, out=tmp_path, resume=old)
    assert not lines_in(tmp_path)


def test_resuming_on_another_engine_is_recorded(tmp_path):
    first = interrupt_after(3, precision="bf16", engine="emulated", out=tmp_path)
    second = train(precision="bf16", engine="torch", out=tmp_path, resume=True)
    assert helpers.load_run(tmp_path).trained_with == {0: first.label, 3: second.label}


def test_resuming_a_finished_run_changes_nothing(whole, folder):
    train(out=folder, resume=True)
    before = (folder / FILE).read_bytes()
    assert_same_run(train(out=folder, resume=True), whole)
    assert (folder / FILE).read_bytes() == before


KILLED_IN_A_SAVE = """
import os, resource, signal, sys
from run_checks import train

def limit(run):  # the kernel kills a process as its file passes this size
    if len(run.losses) == 4:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

train(out=sys.argv[1], save_every=1, on_step=limit)
"""


@posix
def test_a_process_that_dies_halfway_through_a_write_loses_one_step(whole, tmp_path):
    output_of("-c", KILLED_IN_A_SAVE, tmp_path, status=-signal.SIGXFSZ)
    assert set(os.listdir(tmp_path)) == {FILE, "checkpoint.partial", "checkpoint.lock"}
    assert len(helpers.load_run(tmp_path).losses) == 3
    assert_same_run(train(out=tmp_path, resume=True), whole)
    assert os.listdir(tmp_path) == [FILE]


KILLED_AT_RANDOM = """
import os, random, signal, sys, time
import torch._dynamo  # the optimizer's slow import, done once for all the children
from run_checks import train

random.seed(0)
for _ in range(6):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        stepped = lambda run: os.write(writer, b".")
        train(out=sys.argv[1], steps=20, save_every=1, resume=True, on_step=stepped)
        os._exit(0)
    os.close(writer)
    os.read(reader, 1)
    time.sleep(random.uniform(0, 0.03))  # about one save and one step
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
def test_kill_9_at_random_moments_changes_no_loss(tmp_path):
    output_of("-c", KILLED_AT_RANDOM, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert_same_run(train(out=tmp_path, steps=20, resume=True), train(steps=20))


def wait_for_a_new_checkpoint(process, folder):
    def version():
        return (folder / FILE).exists() and (folder / FILE).stat().st_mtime_ns

    old = version()
    while version() == old:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


@posix
def test_the_command_survives_kill_9_and_ctrl_c(tmp_path, capsys):
    text, out = tmp_path / "task.txt", tmp_path / "run"
    text.write_text(TASK.text)
    flags = ["train", "--text", text, "--batch", 1, "--steps", 40, "--save-every", 1, "--out", out]
    with python("-m", "helpers", *flags) as process:
        wait_for_a_new_checkpoint(process, out)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    with python("-m", "helpers", *flags, "--resume") as process:
        wait_for_a_new_checkpoint(process, out)
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    kept = len(helpers.load_run(out).losses)
    assert process.returncode == 130 and "Traceback" not in output
    assert f"Interrupted after step {kept} of 40. It is saved" in output and kept < 40

    assert main([*map(str, flags), "--resume"]) == 0
    printed = capsys.readouterr()
    assert f"Resuming after step {kept}" in printed.out and "40/40" in printed.err
    size = helpers.get_size("tiny", batch=1)
    expected = helpers.train(helpers.load_text(text), size=size, steps=40, progress=False)
    assert_same_run(helpers.load_run(out), expected)


def test_resuming_before_the_first_save_starts_over_and_says_so(whole, tmp_path, capsys):
    assert_same_run(train(out=tmp_path, resume=True), whole)
    assert "no checkpoint yet" in capsys.readouterr().out


def test_ctrl_c_inside_the_optimizer_waits_and_keeps_the_run_in_memory(whole):
    calls, finished = [], []

    def press_twice(*_):
        calls.append(None)
        for _ in range(2 * (len(calls) == 3)):
            signal.raise_signal(signal.SIGINT)

    with listening_for_ctrl_c(), register_optimizer_step_pre_hook(press_twice):
        with pytest.raises(KeyboardInterrupt, match=r"step 3 of 8.*load_run\(\)"):
            for seed in range(2):
                finished.append(train(seed=seed))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not finished
    kept = helpers.load_run()
    assert kept.losses == whole.losses[:3] and kept.generate("abc", 2).startswith("abc")
    with pytest.raises(CheckpointError, match="seed=0, not 1"):
        train(seed=1, resume=True)
    assert_same_run(train(resume=True), whole)
    with pytest.raises(CheckpointError, match="No interrupted run"):
        helpers.load_run()


def test_ctrl_c_on_the_last_step_still_stops_the_caller(whole):
    interrupt_after(8)
    assert_same_run(helpers.load_run(), whole)


def test_a_later_second_ctrl_c_is_not_held_back(monkeypatch):
    monkeypatch.setattr(interrupt, "PATIENCE_S", -1)
    reached = []
    with listening_for_ctrl_c(), pytest.raises(KeyboardInterrupt), interrupt.DeferredInterrupt():
        for press in 1, 2:
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
    assert reached == [1]


def test_training_works_outside_the_main_thread(whole):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train()))
    thread.start()
    thread.join()
    assert runs[0].losses == whole.losses


@posix
def test_a_failed_write_keeps_the_old_checkpoint_and_the_new_steps(whole, folder, tmp_path):
    import resource

    before, limits = (folder / FILE).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="Cannot save step 6.*too large.*Make room"):
            train(out=folder, resume=True, save_every=6)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(folder) == [FILE] and (folder / FILE).read_bytes() == before
    steps = []
    run = train(out=tmp_path / "roomier", resume=True, on_step=lambda r: steps.append(r.losses[-1]))
    assert steps == whole.losses[6:]
    assert_same_run(run, whole)


def test_a_disk_that_really_fills_gives_one_line_and_loses_nothing(tmp_path):
    """The disk is a 5 MB tmpfs that only the command sees. It fits one checkpoint, but not two."""
    disk, text = tmp_path / "disk", tmp_path / "task.txt"
    disk.mkdir()
    text.write_text(TASK.text)
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=5m tmpfs "$0"'
    if not shutil.which("unshare") or subprocess.run([*private, mount, disk]).returncode:
        pytest.skip("cannot mount a private disk here")
    flags = ["train", "--text", str(text), "--batch", "1", "--steps", "4", "--save-every", "2"]
    script = f'{mount}; "$@" --out "$0"; status=$?; cp -r "$0" "$0-copy"; exit $status'
    command = [*private, script, disk, sys.executable, "-m", "helpers", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=FIXTURES.parents[1])
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: Cannot save step 4")
    assert "No space left on device" in result.stderr
    assert os.listdir(f"{disk}-copy") == [FILE]
    assert len(helpers.load_run(f"{disk}-copy").losses) == 2
    assert main([*flags, "--out", f"{disk}-copy", "--resume"]) == 0


def test_any_truncation_or_flipped_bit_is_refused_and_the_file_is_left(folder):
    content, random = (folder / FILE).read_bytes(), np.random.default_rng(0)
    damaged = [content[:n] for n in (0, 5, 100, len(content) // 2, len(content) - 1)]
    for place in [content.index(b"val_losses"), *random.integers(20_000, len(content), 10)]:
        damaged.append(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    for bad in damaged:
        (folder / FILE).write_bytes(bad)
        for attempt in lambda: helpers.load_run(folder), lambda: train(out=folder, resume=True):
            with pytest.raises(CheckpointError, match="truncated or damaged.*Copy it again"):
                attempt()
        assert (folder / FILE).read_bytes() == bad


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resume": False}, "already holds a run.*--resume"),
        ({"steps": 9}, "steps=8, not 9"),
        ({"seed": 1, "steps": 9}, "steps=8, not 9; seed=0, not 1"),
        ({"precision": "bf16"}, "precision=fp8, not bf16"),
        ({"recipe": "current"}, "scaling=delayed, not current"),
        ({"size": replace(DROPOUT, lr=0.5)}, "lr=0.001, not 0.5"),
        ({"optimizer": "adamw-8bit"}, "optimizer=adamw, not adamw-8bit"),
        ({"data": helpers.reversal_task(400, seed=1)}, "another text"),
    ],
)
def test_a_saved_run_is_never_overwritten_by_another(folder, changes, message):
    before = (folder / FILE).read_bytes()
    with pytest.raises(CheckpointError, match=message):
        train(**{"out": folder, "resume": True} | changes)
    assert (folder / FILE).read_bytes() == before


@posix
def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(CheckpointError, match="Another run is writing"):
        train(out=tmp_path, on_step=lambda run: train(out=tmp_path))
    assert len(train(out=tmp_path, steps=1).losses) == 1


def test_a_refused_run_leaves_the_lock_with_its_holder(tmp_path):
    with Store(tmp_path) as holder:
        holder.claim(tmp_path)
        for _ in range(2):
            with (
                pytest.raises(CheckpointError, match="Another run"),
                Store(tmp_path) as other,
            ):
                other.claim(tmp_path)
    assert os.listdir(tmp_path) == []


@posix
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_without_locks_is_used_and_says_so(whole, tmp_path, monkeypatch, capsys, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    assert_same_run(train(out=tmp_path), whole)
    assert "Cannot lock" in capsys.readouterr().out and os.listdir(tmp_path) == [FILE]


def test_no_interrupted_run_takes_the_place_of_another(whole, capsys):
    interrupt_after(5)
    other = interrupt_after(3, seed=1)
    assert_same_run(helpers.load_run(), other)
    interrupt_after(2)  # the first cell again, without resume=True
    assert helpers.load_run().losses == whole.losses[:5]
    assert_same_run(train(seed=1, resume=True), train(seed=1))
    assert_same_run(train(resume=True), whole)
    assert re.findall(r"Resuming after step (\d)", capsys.readouterr().out) == ["3", "5"]
    assert not Store.unsaved


def test_a_run_that_its_folder_holds_is_not_kept_in_memory(tmp_path):
    interrupt_after(2, out=tmp_path)
    with pytest.raises(CheckpointError, match="No interrupted run"):
        helpers.load_run()


def test_weights_that_are_not_finite_never_replace_a_checkpoint(folder):
    with pytest.raises(DivergedError, match="not saved"):
        train(
            out=folder, resume=True, on_step=lambda run: run.model.norm.bias.data.fill_(torch.nan)
        )
    assert len(helpers.load_run(folder).losses) == 3


def test_misplaced_requests_name_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    for attempt, message in [
        (lambda: helpers.load_run(tmp_path), "holds no checkpoint"),
        (lambda: helpers.load_run(tmp_path / "file"), "holds no checkpoint"),
        (helpers.load_run, "No interrupted run"),
        (lambda: train(resume=True), "No interrupted run"),
        (lambda: train(out=tmp_path / "file"), "it is a file"),
        (lambda: train(save_every=2), "Give a folder"),
        (lambda: train(out=tmp_path, save_every=0), "save_every is 0"),
    ]:
        with pytest.raises((CheckpointError, SettingError), match=message):
            attempt()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": "99"}, "version 99.*Update"), ({"format": "pt"}, "not saved by this course")],
)
def test_other_formats_are_refused(folder, stopped, changes, message):
    with safe_open(stopped / FILE, "pt") as file:
        save_file(load_file(stopped / FILE), folder / FILE, file.metadata() | changes)
    with pytest.raises(CheckpointError, match=message):
        helpers.load_run(folder)


def test_a_missing_setting_takes_its_default_and_an_unknown_one_is_refused():
    recipe = helpers.Recipe(margin=2)
    assert rebuild(helpers.Recipe, {"margin": 2}) == recipe
    assert rebuild(helpers.Size, json.loads(json.dumps(asdict(SIZE)))) == SIZE
    with pytest.raises(CheckpointError, match=r"lacks \(novelty\)"):
        rebuild(helpers.Recipe, {"margin": 2, "novelty": 1})


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_run_of_every_released_format_opens_and_resumes(version, tmp_path):
    folder = shutil.copytree(FIXTURES / f"run-v{version}", tmp_path / "run")
    run = helpers.load_run(folder)
    assert len(run.losses) == 40 and run.generate("abc", 4).startswith("abc")
    assert helpers.evaluate(run.model, TASK) == pytest.approx(run.val_loss, rel=2e-3)
    resumed = train(size=run.model.size, steps=50, out=folder, resume=True)
    assert resumed.losses[:40] == run.losses and resumed.val_loss < run.val_loss


@pytest.mark.parametrize(
    "flags", [["--text", "missing.txt"], ["--steps", "0"], ["--precision", "fp7"], ["--lr", "0"]]
)
def test_the_command_gives_one_line_errors_and_makes_no_folder(flags, tmp_path, capsys):
    text = tmp_path / "task.txt"
    text.write_text(TASK.text)
    assert main(["train", "--text", str(text), "--out", str(tmp_path / "run"), *flags]) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ") and error.count("\n") == 1
    assert not (tmp_path / "run").exists()

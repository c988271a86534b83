"""Signals, a folder that goes away, more steps for a finished run, and metadata that is wrong."""

import contextlib
import errno
import json
import os
import shutil
import signal
import sys

import pytest
from run_checks import assert_same_run, interrupt_after, train
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import helpers
from helpers.errors import CheckpointError
from helpers.hardware.machine import default_device
from helpers.training import interrupt
from helpers.training.checkpoint import FILE, Checkpoint, checksum
from helpers.training.saving import Store

pytestmark = [
    pytest.mark.skipif(default_device() != "cpu", reason="exact only on a CPU"),
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and files"),
]


@pytest.fixture(autouse=True)
def nothing_held_in_memory(monkeypatch):
    monkeypatch.setattr(Store, "unsaved", {})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return train(out=folder), folder


@pytest.fixture
def whole(finished):
    return finished[0]


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "copy")


def after(step, action):
    return lambda run: len(run.losses) == step and action()


@contextlib.contextmanager
def handled_by(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) == handler
    finally:
        signal.signal(number, previous)


def send(number):
    assert signal.getsignal(number) != signal.SIG_DFL, "the signal would end the tests"
    signal.raise_signal(number)


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGHUP", 129)])
def test_a_repeated_signal_in_a_step_saves_it(name, status, whole, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(interrupt, "PATIENCE_S", -1)  # at which a second Ctrl-C would not wait
    number, calls = signal.Signals[name], []

    def send_twice(*_):
        calls.append(None)
        for _ in range(2 * (len(calls) == 3)):
            send(number)

    with (
        handled_by(number, signal.SIG_DFL),
        register_optimizer_step_pre_hook(send_twice),
        pytest.raises(SystemExit) as ending,
    ):
        train(out=tmp_path)
    assert ending.value.code == status and os.listdir(tmp_path) == [FILE]
    assert f"{name}: Interrupted after step 3 of 8. It is saved" in capsys.readouterr().err
    assert helpers.load_run(tmp_path).losses == whole.losses[:3]
    assert_same_run(train(out=tmp_path, resume=True), whole)


def test_a_hang_up_saves_the_run_though_nothing_can_be_printed(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EPIPE, "Broken pipe")

    def hang_up():
        monkeypatch.setattr("tqdm.tqdm.update", fail)
        monkeypatch.setattr(sys.stderr, "write", fail)
        send(signal.SIGHUP)

    with handled_by(signal.SIGHUP, signal.SIG_DFL), pytest.raises(SystemExit, match="129"):
        train(out=tmp_path, progress=True, on_step=after(1, hang_up))
    assert Checkpoint.read(tmp_path).step == 1


def test_nohup_and_a_programs_own_handler_are_left_alone(tmp_path):
    heard = []
    with (
        handled_by(signal.SIGHUP, signal.SIG_IGN),
        handled_by(signal.SIGTERM, lambda number, _: heard.append(number)),
    ):
        both = after(1, lambda: [send(signal.SIGHUP), send(signal.SIGTERM)])
        assert len(train(out=tmp_path, steps=2, on_step=both).losses) == 2
    assert heard == [signal.SIGTERM]


def test_with_nowhere_to_save_sigterm_is_not_held_back():
    handlers = []
    with handled_by(signal.SIGTERM, signal.SIG_DFL):
        train(steps=1, on_step=lambda _: handlers.append(signal.getsignal(signal.SIGTERM)))
    assert handlers == [signal.SIG_DFL]


def test_a_finished_run_trains_further_and_can_stop_on_the_way(whole, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    longer = train(out=folder, steps=14, resume=True)
    assert longer.losses[:8] == whole.losses and len(longer.losses) == 14
    assert longer.val_loss < whole.val_loss == longer.val_losses[8]
    assert Checkpoint.read(folder).tensors["optimizer.norm.bias.step"] == 14  # AdamW went on too
    interrupt_after(10, out=other, steps=14, resume=True)
    assert_same_run(train(out=other, steps=14, resume=True), longer)
    assert_same_run(helpers.load_run(other), longer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"steps": 7}, "steps=8, not 7"), ({"steps": 9, "seed": 1}, "with seed=0, not 1")],
)
def test_nothing_else_about_a_finished_run_can_change(folder, changes, message):
    with pytest.raises(CheckpointError, match=message):
        train(out=folder, resume=True, **changes)


def test_a_finished_run_that_was_never_saved_names_the_remedy(whole):
    with pytest.raises(CheckpointError, match="trained further only if it was saved, with out="):
        train(steps=9, resume=True)


def test_a_change_of_directory_does_not_move_the_run(whole, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    train(out="run", on_step=after(1, lambda: os.chdir("elsewhere")))
    assert os.listdir(tmp_path / "run") == [FILE] and os.listdir(tmp_path / "elsewhere") == []
    assert_same_run(helpers.load_run(tmp_path / "run"), whole)
    (tmp_path / "elsewhere").rmdir()
    with pytest.raises(CheckpointError, match="working directory is gone"):
        train(out="run")


@pytest.mark.parametrize(
    "accident",
    [
        lambda out: shutil.rmtree(out.parent),
        lambda out: out.rename(out.with_name("moved")),
        lambda out: (out / "checkpoint.lock").unlink(),
    ],
    ids=["deleted", "moved", "lock deleted"],
)
def test_a_folder_that_goes_away_is_made_and_locked_again(accident, whole, tmp_path, capsys):
    out = tmp_path / "runs" / "run"

    def on_step(run):
        if len(run.losses) == 3:
            accident(out)
        if len(run.losses) == 5:
            with pytest.raises(CheckpointError, match="Another run"), Store(out) as other:
                other.claim(out)

    train(out=out, save_every=2, on_step=on_step)
    assert capsys.readouterr().out.count("was deleted, moved or emptied") == 1
    assert os.listdir(out) == [FILE]
    assert_same_run(helpers.load_run(out), whole)


@pytest.mark.parametrize("newcomer", ["running", "finished", "a file"])
def test_what_has_taken_a_deleted_folders_place_is_spared(newcomer, whole, folder, tmp_path):
    out = tmp_path / "run"
    with Store(out) as other:

        def take_over():
            shutil.rmtree(out)
            {
                "running": lambda: other.claim(out),
                "finished": lambda: shutil.copytree(folder, out),
                "a file": out.touch,
            }[newcomer]()

        with pytest.raises(CheckpointError, match="was deleted.*still in memory"):
            train(out=out, on_step=after(1, take_over))
        assert not other.lost_hold()
    assert newcomer != "finished" or Checkpoint.read(out).step == 8
    assert helpers.load_run().losses == whole.losses[:4]
    assert_same_run(train(out=tmp_path / "another", resume=True), whole)


def test_a_missing_folder_is_not_called_a_full_disk(folder, tmp_path):
    with pytest.raises(CheckpointError, match="the folder is gone. Choose another"):
        Checkpoint.read(folder).write(tmp_path / "missing")


def rewrite(folder, edit):
    """Change a checkpoint, and make its checksum fit."""
    with safe_open(folder / FILE, "pt") as file:
        header = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()}
    content = json.loads(header["run"])
    edit(content["settings"], content["state"], tensors)
    run = json.dumps(content)
    save_file(tensors, folder / FILE, header | {"run": run, "crc32": checksum(run, tensors)})


WRONG = {
    "width": lambda settings, *_: settings["size"].update(width=2**20),
    "context": lambda settings, *_: settings["size"].update(context=2**30),
    "number of weights": lambda settings, *_: settings["size"].update(layers=10**6),
    "batch": lambda settings, *_: settings["size"].update(batch=10**9),
    "amax history": lambda settings, *_: settings["recipe"].update(history=10**5),
    "step as 3": lambda _, state, __: state.update(step=3),
    "step is too large": lambda settings, *_: settings.update(steps=2),
    "heads is 'two'": lambda settings, *_: settings["size"].update(heads="two"),
    "lacks 'size'": lambda settings, *_: settings.pop("size"),
    "lacks 'val_losses'": lambda _, state, __: state.pop("val_losses"),
    "lacks 'losses'": lambda _, __, tensors: tensors.pop("losses"),
}


@pytest.mark.parametrize("sign", WRONG)
def test_metadata_that_its_tensors_belie_is_refused_before_any_model(sign, folder, monkeypatch):
    rewrite(folder, WRONG[sign])
    monkeypatch.setattr("helpers.training.saving.build_model", None)
    with pytest.raises(CheckpointError, match=f"damaged \\(.*{sign}.*Copy it again"):
        helpers.load_run(folder)


def test_a_tensor_of_another_shape_is_not_broadcast(folder):
    name = "optimizer.norm.bias.exp_avg"
    rewrite(folder, lambda _, __, tensors: tensors.update({name: tensors[name][:1]}))
    with pytest.raises(CheckpointError, match=f"no {name} of shape"):
        train(out=folder, resume=True)

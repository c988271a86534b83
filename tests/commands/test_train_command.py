"""What `python -m helpers train` says when it cannot go on."""

import re

import pytest
from engine_checks import TASK

import helpers
from helpers.__main__ import main


@pytest.fixture
def error_of(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.txt").write_text(TASK.text)
    (tmp_path / "french.txt").write_bytes("déjà vu ".encode("cp1252") * 99)

    def run(flags, status=1):
        assert main(f"train --text task.txt --out run --batch 1 {flags}".split()) == status
        return capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--steps {10**30}", "--steps is too large"),
        (f"--batch {10**400}", "--batch is too large"),
        (f"--seed {2**64}", "--seed is too large"),
        pytest.param(
            f"--batch {10**12}",
            "needs at least .* GiB.*--batch",
            marks=pytest.mark.skipif(not helpers.detect().memory_gib, reason="memory unknown"),
        ),
        ("--lr nan", "--lr is nan"),
        ("--eval-every 0", "--eval-every is 0"),
        ("--save-every 0", "--save-every is 0"),
        ("--engine torch", "Use engine='auto'.*--engine"),
        ("--precision bf16 --recipe block", "takes no recipe.*--precision.*--recipe"),
        ("--text french.txt", "--encoding.*cp1252"),
    ],
    ids=lambda text: text[:20],
)
def test_a_refusal_comes_before_any_work_and_names_flags(error_of, tmp_path, flags, message):
    error = error_of(flags)
    assert re.search(message, error)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("rate", ["1e30", "1e300"])
def test_a_diverging_run_names_flags(error_of, rate):
    error = error_of(f"--lr {rate}")
    assert "--lr" in error


def test_resuming_names_flags_and_takes_more_steps(error_of):
    error_of("--steps 1", status=0)
    assert "Continue it with resume=True (--resume), or" in error_of("--steps 2")
    assert "started with lr=0.001, not 0.5" in error_of("--steps 2 --resume --lr 0.5")
    assert "2/2" in error_of("--steps 2 --resume", status=0)


@pytest.mark.parametrize("name", ["lr=0.1.txt", "seed=1", "steps"])
def test_a_file_s_name_is_quoted_as_it_is(error_of, tmp_path, name):
    (tmp_path / name).touch()
    assert error_of(f"--text {name}").startswith(f"error: {name} is empty")


def test_a_named_encoding_reaches_the_loader(error_of):
    assert "1/1" in error_of("--text french.txt --encoding cp1252 --steps 1", status=0)

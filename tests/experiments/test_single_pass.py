import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import helpers
from benchmarks.experiments import single_pass
from benchmarks.experiments.single_pass import OnePass
from helpers import recorded
from helpers.errors import SettingError


@given(st.integers(200, 2000), st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_no_byte_is_a_target_twice_and_the_text_runs_out_with_an_error(length, batch, time, seed):
    size, places = helpers.Size(16, 1, 1, time, batch), torch.arange(length)
    data, steps = OnePass("places", "", places, places), (length - 1) // time // batch
    inputs, targets = map(
        torch.cat, zip(*(data.batch(size, step, seed) for step in range(steps)), strict=True)
    )
    assert torch.equal(inputs + 1, targets)
    assert len(targets.unique()) == steps * size.tokens >= length - size.tokens
    with pytest.raises(SettingError, match="runs out"):
        data.batch(size, steps, seed)


def test_a_seed_fixes_the_order():
    data = OnePass.from_text(helpers.reversal_task(400).text)
    first, again, other = (data.batch("tiny", 1, seed)[0] for seed in (3, 3, 4))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_installed_packages_have_text_enough_for_one_pass():
    text, size = single_pass.python_source.__wrapped__(), single_pass.SIZE
    assert single_pass.STEPS * size.tokens > 50e6
    assert text.batch(size, single_pass.STEPS - 1)[0].shape == (size.batch, size.context)
    assert sum(tokens.numel() for tokens, _ in text.val_batches(size)) > 2e6


def test_a_run_gives_a_row_like_the_recorded_ones(monkeypatch):
    text = OnePass.from_text(helpers.reversal_task(400).text)
    changes = {"SIZE": helpers.get_size("tiny"), "STEPS": 4, "WINDOW": 2}
    changes |= {"python_source": lambda: text, "SETTINGS": {"fp8": {"engine": "emulated"}}}
    for name, value in changes.items():
        monkeypatch.setattr(single_pass, name, value)
    row = single_pass.train_one("fp8", 1)
    assert row.keys() == recorded.load("single_pass")["rows"][0].keys() and len(row["losses"]) == 2
    assert row["loss"] != row["loss_in_bf16"] == pytest.approx(row["loss"], rel=0.01)


def test_every_recorded_case_has_every_seed():
    rows = recorded.load("single_pass")["rows"]
    for case in {row["case"] for row in rows}:
        assert [row["seed"] for row in rows if row["case"] == case] == list(single_pass.SEEDS)


def test_gaps_are_paired_by_seed_and_have_scipy_s_interval():
    random = np.random.default_rng(0)
    plain, gap = random.uniform(1, 2, 10), random.normal(0.005, 0.003, 10)
    losses = {"bf16-te": plain, "fp8-te": plain * (1 + gap)}
    rows = [
        {"case": case, "seed": seed, "loss": own[seed], "loss_in_bf16": plain[seed]}
        for case, own in losses.items()
        for seed in random.permutation(10)
    ]
    found = single_pass.gaps(recorded.live({"rows": rows})).set_index(["case", "scored"])
    mean, margin = found.loc[("fp8-te", "FP8"), ["gap", "margin"]]
    interval = stats.ttest_1samp(gap, 0).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(interval)
    assert found.gap["fp8-te", "BF16"] == found.gap["bf16-te", "BF16"] == 0

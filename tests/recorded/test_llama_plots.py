"""Notebook 11's figures say what the recorded results say."""

import matplotlib.pyplot as plt
import pytest

from helpers import recorded
from helpers.plots import llama
from helpers.recorded.gaps import fine_tuning_gaps

FINE_TUNES = "fine_tuning", "fine_tuning_long", "fine_tuning_check"


@pytest.fixture(autouse=True)
def keep_the_figure(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    yield
    plt.close("all")


def test_the_headline_s_bars_bear_out_its_title():
    llama.headline(recorded.load("benchmark"))
    speed, memory = ([bar.get_width() for bar in axes.containers[0]] for axes in plt.gcf().axes)
    assert "faster in all three runs, and save most memory with LoRA" in plt.gcf().get_suptitle()
    assert len(speed) == 3 and min(speed) > 1
    assert "LoRA" in min(zip(memory, llama.SIZES.values(), strict=True))[1]


def test_every_fp8_fine_tune_has_a_point_in_its_own_row():
    results = [recorded.load(name) for name in FINE_TUNES]
    llama.gaps(*results)
    (axes,) = plt.gcf().axes
    names = [label.get_text().split(", ", 1)[1] for label in axes.get_yticklabels()]
    for case, line in zip(llama.CASES, axes.lines, strict=False):
        kept = (fine_tuning_gaps(result)["kept"].xs(case, level="case") for result in results)
        wanted = [(setting, share) for each in kept for (setting, _), share in each.items()]
        drawn = [(names[round(place)], share) for share, place in line.get_xydata()]
        assert sorted(drawn) == sorted(wanted)

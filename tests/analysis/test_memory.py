import pytest
from hypothesis import given
from hypothesis import strategies as st

import helpers
from helpers import recorded
from helpers.analysis import memory


@pytest.mark.parametrize("size", ["small", "wide", "xl"])
@pytest.mark.parametrize("case", memory.FOOTPRINTS)
def test_the_formula_predicts_the_recorded_peak(size, case):
    rows = recorded.load("benchmark")["rows"]
    (measured,) = (row["peak_mib"] for row in rows if (row["size"], row["case"]) == (size, case))
    assert memory.peak_mib(helpers.SIZES[size], case) == pytest.approx(measured, rel=0.1)


def test_it_counts_the_real_models_weights():
    model = helpers.build_model("tiny", "fp32")
    weights = sum(weight.nbytes for weight in model.parameters()) / 2**20
    counted = memory.parts_mib(model.size, "fp8-te")["master weights"]
    assert counted == pytest.approx(weights, rel=0.01)


@given(st.sampled_from(list(memory.FOOTPRINTS)), st.floats(1, 80))
def test_the_largest_batch_fits_and_the_next_does_not(case, gib):
    batch = memory.largest(helpers.SIZES["wide"], case, "batch", gib)

    def fits(batch):
        return memory.peak_mib(helpers.get_size("wide", batch=batch), case) <= 0.9 * 1024 * gib

    assert not fits(batch + 1) and (batch == 0 or fits(batch))


def test_the_recorded_trials_are_of_todays_predictions():
    from benchmarks.experiments.capacity import SHAPES

    rows = recorded.load("capacity")["rows"]
    assert len(rows) == 16
    for row in rows:
        predicted = memory.largest(
            SHAPES[row["varied"]], row["case"], row["varied"], row["cap_gib"]
        )
        assert row["predicted"] == predicted
        assert row["status"] == ("ok" if row[row["varied"]] == predicted else "out of memory")

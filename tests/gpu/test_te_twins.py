import pytest

import helpers
from helpers.analysis.diagnostics import ScaleTrace
from helpers.analysis.validation import compare_logits, held_out_logits, twin

pytestmark = [pytest.mark.gpu, pytest.mark.te]

SIZE = helpers.Size(width=128, layers=1, heads=4, context=64, batch=8, lr=1e-3)
TASK = helpers.reversal_task(2000)


@pytest.fixture(scope="module")
def traced():
    trace = ScaleTrace()
    return helpers.train(TASK, "fp8", "te", SIZE, 40, progress=False, on_step=trace), trace


def test_the_trace_sees_tes_scales_move_under_a_cuda_graph(traced):
    _, trace = traced
    for name, top in ("blocks.0.fc2.input", 448), ("blocks.0.qkv.grad", 57344):
        expected = (top / trace.amax[name].rolling(16).max()).shift(1)
        assert trace.scale[name].tolist()[16:] == pytest.approx(expected.tolist()[16:], rel=1e-5)
        assert trace.amax[name].nunique() > 10


@pytest.mark.parametrize("engine", ["te", "emulated"])
def test_a_twin_of_a_te_model_has_its_scales_and_its_predictions(traced, engine):
    model = traced[0].model
    copy = twin(model, "fp8", engine)
    for name, state in model.scales().items():
        assert copy.scales()[name].scale.item() == state.scale.item() != 1
    assert compare_logits(held_out_logits(model, TASK), held_out_logits(copy, TASK)).kl < 1e-3

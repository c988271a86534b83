import pytest
import torch
from torch import nn

import helpers
from helpers.analysis.diagnostics import ScaleTrace, cast_losses
from helpers.engines.emulated import EmulatedLinear
from helpers.errors import SettingError

SIZE = helpers.Size(width=32, layers=2, heads=2, context=16, batch=4, lr=1e-3, dropout=0.1)
TASK = helpers.reversal_task(400)


def train(trace, precision="fp8", steps=24, **options):
    return helpers.train(
        TASK, precision, "emulated", SIZE, steps, progress=False, on_step=trace, **options
    )


def losses_of(layer, x, grad):
    return cast_losses(layer, lambda: (layer(x) * grad).sum()).set_index("role")


def test_the_trace_follows_the_weights_and_the_scale_formula():
    trace, largest = ScaleTrace(), []

    def watch(run):
        trace(run)
        largest.append(run.model.block(1).fc1.weight.abs().max().item())

    train(watch, recipe=helpers.Recipe(history=4))
    assert trace.amax.shape == trace.scale.shape == (24, 2 * 4 * 3)
    # A step casts the weight that the step before it left.
    assert trace.amax["blocks.1.fc1.weight"].tolist()[1:] == largest[:-1]
    for name, top in ("blocks.0.qkv.input", 448), ("blocks.1.fc2.grad", 57344):
        expected = (top / trace.amax[name].rolling(4).max()).shift(1)
        assert trace.scale[name].tolist()[4:] == pytest.approx(expected.tolist()[4:], rel=1e-6)


def test_tracing_does_not_change_the_run():
    assert train(ScaleTrace(), steps=5).losses == pytest.approx(train(None, steps=5).losses)


def test_a_trace_says_when_it_cannot_work():
    with pytest.raises(SettingError, match="keeps no scales"):
        train(ScaleTrace(), "bf16")
    with pytest.raises(SettingError, match="history=2"):
        train(ScaleTrace(), recipe=helpers.Recipe(history=1))
    trace = ScaleTrace()
    with pytest.raises(SettingError, match="empty"):
        _ = trace.amax
    train(trace, steps=2)
    with pytest.raises(SettingError, match="new ScaleTrace"):
        train(trace)


@pytest.mark.parametrize("scaling", ["none", "delayed"])
def test_counts_on_values_placed_by_hand(scaling):
    layer = EmulatedLinear(8, 4, recipe=helpers.Recipe(scaling))  # a delayed scale starts at 1
    x = torch.tensor([[0.0, 0.0, 1e-4, -1e-4, 1.0, 448.0, 500.0, -1e4]])
    found = losses_of(layer, x, torch.tensor([1e-6, 1.0, 1.0, 1e5]))
    assert found.loc["input", ["amax", "underflow", "saturation"]].tolist() == [1e4, 2 / 6, 2 / 8]
    assert found.loc["grad", ["underflow", "saturation"]].tolist() == [1 / 4, 1 / 4]


@pytest.mark.parametrize("seed", range(5))
def test_counts_match_torchs_own_cast(seed):
    torch.manual_seed(seed)
    layer = EmulatedLinear(32, 16)
    layer.casts["input"].scale.fill_(scale := 3.0**seed)
    x = torch.randn(64, 32) * (4 * torch.randn(64, 32)).exp()
    rounded = (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale
    found = losses_of(layer, x, 1.0).loc["input"]
    assert found.underflow == pytest.approx((rounded == 0).float().mean().item())
    assert found.saturation == pytest.approx((x.abs() * scale > 448).float().mean().item())
    assert found.error == pytest.approx(((rounded - x).norm() / x.norm()).item(), rel=1e-4)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_scales_taken_from_the_tensor_never_clip(recipe):
    found = losses_of(EmulatedLinear(32, 16, recipe=recipe), 1e6 * torch.randn(8, 32), 1e9)
    assert found.saturation.tolist() == [0, 0, 0]


def test_counting_leaves_any_module_as_it_was():
    model = nn.Sequential(EmulatedLinear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    x = torch.randn(16, 8)
    model(x).square().sum().backward()

    def state():
        tensors = [*model.buffers(), *(w.grad for w in model.parameters()), torch.get_rng_state()]
        return [tensor.clone() for tensor in tensors]

    def fails():
        model(x)
        raise KeyError("the caller's own")

    before = state()
    with torch.no_grad():
        found = cast_losses(model, lambda: model(5 * x).square().sum())
    with pytest.raises(KeyError):
        cast_losses(model, fails)
    assert found.layer.tolist() == ["0"] * 3
    assert all(map(torch.equal, before, state()))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_layer_that_runs_twice_is_counted_over_both_calls():
    layer = EmulatedLinear(4, 4, recipe=helpers.Recipe("none"))
    small, plain = torch.full((1, 4), 1e-6), torch.ones(3, 4)
    found = cast_losses(layer, lambda: layer(small).sum() + layer(plain).sum())
    assert found.set_index("role").underflow["input"] == 1 / 4


def test_a_frozen_model_reports_its_forward_casts():
    layer = EmulatedLinear(4, 4).requires_grad_(False)
    assert losses_of(layer, torch.ones(2, 4), 1.0).index.tolist() == ["input", "weight"]


def test_nothing_to_count_is_an_error():
    with pytest.raises(SettingError, match="no emulated layers.*twin"):
        cast_losses(nn.Linear(2, 2), lambda: torch.zeros(()))
    with pytest.raises(SettingError, match="ran none"):
        cast_losses(EmulatedLinear(2, 2), lambda: torch.zeros(()))

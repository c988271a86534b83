import copy
import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
from conversion_checks import language_model, mlp, through_fp8
from torch import nn

import helpers
from benchmarks.experiments.conversion import predict
from helpers import Recipe, recorded
from helpers.assessment.layer_errors import Call
from helpers.assessment.options import EAGER_MS, drop_in
from helpers.assessment.step_cost import AMAX_PASS, Cost, Workload, estimate, trace
from helpers.assessment.verdict import WORTHWHILE
from helpers.errors import DivergedError, SettingError

QUICK = {"steps": 3, "seeds": 2}


@pytest.fixture(autouse=True)
def an_imagined_gpu(tmp_path, monkeypatch):
    """Round numbers: FP8 halves a matmul, and at width 1024 the casts take the other half."""
    monkeypatch.setenv("FP8_COURSE_RECORDED", str(tmp_path))
    matmuls = [
        {"width": 1024 * k, "bf16_ms": k**2, "fp8_ms": k**2 / 2, "casts_ms": k / 2 / AMAX_PASS}
        for k in (1, 4)
    ]
    recorded.save({"tokens": 16384, "rows": matmuls}, recorded.path_of("break_even"))
    shared = {"width": 1024, "layers": 1, "status": "ok"}
    steps = [
        {"case": "bf16-compiled", "step_ms": 3, "profile_ms": {"matmul": 2}, **shared},
        {"case": "bf16-eager", "step_ms": 0.4, **shared},
        {"case": "fp8-te-eager", "step_ms": 2, **shared},
        {"case": "bf16-eager", "step_ms": 99, **shared, "size": "llama-1b", "width": 1},  # no GPT
    ]
    recorded.save({"rows": steps}, recorded.path_of("benchmark"))


def pairs(count=4):
    torch.manual_seed(1)
    return [(x, x.flip(1)) for x in torch.randn(count, 24, 32)]


def test_a_small_model_stays_in_bf16_and_is_left_untouched():
    model = language_model("gpt2")
    model.transformer.h[0].requires_grad_(False)
    batches = torch.randint(96, (8, 12)).split(2)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        verdict = helpers.assess(model, batches, **QUICK)
    assert verdict.decision == "stay in BF16" and verdict.quality == "holds"
    assert not verdict.cost.measured and "estimated from" in str(verdict)
    assert verdict.layers["output error"].between(0.02, 0.06).all()
    assert verdict.layers["weight grad error"].isna().tolist() == [True] * 4 + [False] * 4
    assert verdict.curves.shape == (3, 4) and verdict.runs["bf16"].std() > 0 and verdict.gap != 0
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert str(model) == str(before) and not model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)
    assert helpers.assess(model, batches, **QUICK).runs.equals(verdict.runs)


def test_the_halves_of_a_pair_share_batches_and_dropout():
    model = nn.Sequential(nn.Dropout(0.5), mlp())
    curves = helpers.assess(model, pairs(8), **QUICK).curves
    paired = (curves["fp8"] - curves["bf16"]).abs().max().max()
    assert 0 < paired < (curves["bf16", 0] - curves["bf16", 1]).abs().max() / 5


def test_layer_errors_match_an_oracle_through_an_in_place_relu():
    model, batches = mlp(), [(x.view(2, 12, 32), y.view(2, 12, 32)) for x, y in pairs(2)]
    model[0] = nn.Linear(32, 64)
    found = helpers.assess(model, batches, **QUICK).layers.loc["0"]
    x, w = batches[0][0].flatten(0, 1), model[0].weight.detach()
    hidden = model[0](x).detach().requires_grad_()
    (model[2](hidden.relu()) - batches[0][1].flatten(0, 1)).square().mean().backward()
    x8, w8 = (through_fp8(t, torch.float8_e4m3fn) for t in (x, w))
    g8 = through_fp8(hidden.grad, torch.float8_e5m2)
    for key, rounded, exact in [
        ("output error", x8 @ w8.T, x @ w.T),
        ("weight grad error", g8.T @ x8, hidden.grad.T @ x),
    ]:
        expected = ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).nanmean().item()
        assert found[key] == pytest.approx(expected, rel=1e-3)
    assert math.isnan(found["input grad error"])


def test_a_layer_with_an_outlier_and_one_that_never_runs_are_kept():
    model = nn.ModuleDict({"first": mlp(), "second": mlp(), "spare": mlp()})
    with torch.no_grad():
        model["second"][0].weight[5] *= 1e6
        model["second"][0].weight[6] = -model["second"][0].weight[5]  # one of them passes the ReLU
        model["second"][2].weight[:, 5:7] = 0

    def loss(model, batch):
        return (model["second"](model["first"](batch[0])) - batch[1]).square().mean()

    verdict = helpers.assess(model, pairs(), loss, lr=1e-9, **QUICK)
    assert list(verdict.keep) == ["second.0", "second.2", "spare.0", "spare.2"]
    assert "underflow" in verdict.keep["second.0"] and "never ran" in verdict.keep["spare.0"]
    assert verdict.report.converted == helpers.convert(model, keep=verdict.keep)[1].converted


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("keep", ["*.down_proj", ["model.layers.1", "lm_head"]])
def test_keep_repeats_the_conversion_that_was_judged(keep, fuse):
    model, batches = language_model("llama"), [*torch.randint(96, (4, 2, 9))]
    verdict = helpers.assess(model, batches, keep=keep, fuse=fuse, **QUICK)
    asked = helpers.convert(copy.deepcopy(model), keep=keep, fuse=fuse)[1]
    again = helpers.convert(model, keep=verdict.keep, fuse=fuse)[1]
    assert again.layers == verdict.report.layers == asked.layers and again.fused == asked.fused


@pytest.mark.parametrize("name", ["a*", "a?", "a[b]", "[!x]b", "<a b>"])
def test_keep_names_only_its_own_layers_whatever_their_characters(name):
    inner = {name: nn.Linear(32, 32), "ab": nn.Linear(32, 32), "mine": nn.Linear(32, 32)}
    model = nn.ModuleDict(inner)

    def loss(model, batch):  # the layer with the odd name never runs
        return (model["mine"](model["ab"](batch[0])) - batch[1]).square().mean()

    verdict = helpers.assess(model, pairs(), loss, keep="mi*", keep_head=False, **QUICK)
    assert list(verdict.keep) == [name, "mine"] and verdict.gap != 0
    again = helpers.convert(model, keep=verdict.keep, keep_head=False)[1]
    assert again.converted == verdict.report.converted == ["ab"]


def test_keeping_every_layer_is_not_blamed_on_fp8():
    verdict = helpers.assess(mlp(), pairs(), keep="*", **QUICK)
    assert list(verdict.keep) == ["0", "2"] and verdict.decision == "no verdict"


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        self.side = nn.Linear(32, 32)

    def forward(self, x):
        return super().forward(x) + self.side(x)


def test_a_converted_layer_inside_one_that_is_left_is_tried_in_fp8():
    verdict = helpers.assess(Adapted(), pairs(), keep_head=False, **QUICK)
    assert verdict.report.converted == ["side"] and verdict.gap != 0


@pytest.mark.parametrize(
    "model",
    [nn.Linear(32, 32), nn.TransformerEncoderLayer(32, 2, 64), helpers.convert(mlp())[0]],
    ids=["a bare layer", "torch's encoder", "converted already"],
)
def test_other_kinds_of_model(model):
    before = str(model)
    verdict = helpers.assess(model, pairs(), **QUICK)
    assert 0 < abs(verdict.gap) < 0.02 * verdict.start["bf16"]
    assert str(model) == before


def test_saturation_shows_when_a_batch_outgrows_a_delayed_scale():
    batches = pairs()
    batches[1] = 50 * batches[1][0], batches[1][1]
    verdict = helpers.assess(mlp(), batches, recipe=Recipe(), **QUICK)
    assert verdict.layers.loc["0", "saturation"] > 0.8
    assert verdict.decision == "stay in BF16" and "no layer is left" in str(verdict)


@pytest.mark.parametrize(
    ("fp8", "speedup", "measured", "decision"),
    [
        ([2.0, 2.1, 2.21], 1.3, True, "switch to FP8"),
        ([2.0, 2.1, 2.22], 1.3, True, "try FP8"),  # two standard errors would clear it
        ([2.0, 2.1, 2.21], 1.3, False, "try FP8"),
        ([2.0, 2.1, 2.21], 1.05, True, "stay in BF16"),
        ([2.2, 1.9, 2.2], 1.3, True, "try FP8"),
        ([2.1, 2.2, 2.31], 1.3, True, "stay in BF16"),
        ([2.0, 2.1, math.nan], 1.3, True, "stay in BF16"),
    ],
)
def test_the_decision(fp8, speedup, measured, decision):
    verdict = replace(
        helpers.assess(mlp(), pairs(), **QUICK),
        runs=pd.DataFrame({"bf16": [2.0, 2.1, 2.2], "fp8": fp8}),
        cost=Cost(speedup, 1, 10, 9, 1024, measured, "imagined"),
    )
    assert verdict.decision == decision and decision in str(verdict)


def test_the_estimate_by_hand():
    def cost(width, tokens=None, converted=("a",)):
        call = Call("a", 16384, width, 4 * width, True, True)
        return estimate(Workload((call,), 2**30, 2**30), converted, tokens)

    assert (cost(1024).bf16_ms, cost(1024).fp8_ms) == pytest.approx((1.5, 1.5))
    assert (cost(4096).bf16_ms, cost(4096).fp8_ms) == pytest.approx((16 + 8, 8 + 2 + 8))
    assert cost(4096).bf16_mib - cost(4096).fp8_mib == 64
    assert cost(4096, 32768).bf16_ms == pytest.approx(48)
    assert cost(4096, converted=()).speedup == 1
    assert cost(1024, 16).launch_bound and cost(1024, 16).speedup == pytest.approx(0.1 / 0.5)


@pytest.mark.parametrize(("tokens", "waits"), [(16, True), (8192, True), (2**20, False)])
def test_a_drop_in_step_says_when_python_sets_its_time(tokens, waits):
    """At 8,192 tokens the GPU needs 0.75 ms: longer than TE's launches, but less than ours."""
    work = Workload((Call("a", 16384, 1024, 4096, True, True),), 0, 0)
    cost = drop_in(work, ["a"], tokens)
    assert cost.launch_bound == waits == (cost.fp8_ms == EAGER_MS)


def test_the_real_recordings_favour_only_wide_models_and_large_steps(monkeypatch):
    monkeypatch.delenv("FP8_COURSE_RECORDED")
    assert predict("GPT-2", [16384])[16384] < WORTHWHILE
    small, large = predict("Llama 4096 x 4", [64, 16384]).values()
    assert small < 1 and WORTHWHILE < large < 2


def test_a_frozen_layer_costs_a_third_in_kernels_and_in_launches():
    for tokens in 16, 16384:
        learning, frozen = (
            estimate(Workload((Call("a", tokens, 4096, 16384, needs, needs),), 0, 0), ["a"])
            for needs in (True, False)
        )
        assert 3 * frozen.fp8_ms == pytest.approx(learning.fp8_ms)
        assert frozen.launch_bound == (tokens == 16)


def test_a_trace_sees_shapes_and_what_needs_gradients():
    model = mlp()
    model[2].requires_grad_(False)
    work = trace(model, {"a": model[0], "b": model[2]}, lambda: model(torch.ones(2, 5, 32)).sum())
    assert work.calls == (Call("a", 10, 32, 64, False, True), Call("b", 10, 64, 32, True, False))
    assert work.activation_bytes == 2 * 10 * (32 + 64)
    assert work.state_bytes == 16 * 32 * 64 + 4 * (64 * 32 + 32)


def test_dicts_labels_loaders_and_other_optimizers():
    tokens = torch.randint(96, (4, 2, 9))
    dicts = ({"input_ids": ids, "labels": ids} for ids in tokens)
    assert helpers.assess(language_model("llama"), dicts, **QUICK).start["fp8"] > 4
    data = torch.utils.data.TensorDataset(torch.randn(40, 32), torch.randint(32, (40,)))
    verdict = helpers.assess(
        mlp(),
        torch.utils.data.DataLoader(data, 10),
        optimizer=lambda weights: torch.optim.SGD(weights, 0.0),
        **QUICK,
    )
    assert verdict.runs.to_dict("records") == [verdict.start] * 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": "gpt2"}, SettingError, "torch.nn.Module"),
        ({"model": mlp().requires_grad_(False)}, SettingError, "no weight to train"),
        ({"batches": pairs(1)}, SettingError, "two batches"),
        ({"batches": torch.ones(4, 32)}, SettingError, "two batches"),
        ({"batches": [torch.ones(4, 32)] * 2}, SettingError, "pass loss="),
        ({"batches": [(x / 0, y) for x, y in pairs()]}, DivergedError, "even without FP8"),
        ({"loss": lambda model, batch: model(batch[0])}, SettingError, "one value"),
        ({"loss": lambda model, batch: torch.ones(())}, SettingError, "no gradient"),
        ({"loss": "mse"}, SettingError, "function"),
        ({"seeds": 1}, SettingError, "2 or more"),
        ({"lr": -1}, SettingError, "above 0"),
        ({"lr": 1e30}, DivergedError, "Lower lr"),
        ({"steps": 10**9}, SettingError, "steps is too large. Give 10,000"),
        ({"seeds": 101}, SettingError, "seeds is too large. Give 100"),
        ({"tokens_per_step": 10**400}, SettingError, "tokens_per_step is too large"),
        ({"tokens_per_step": 0}, SettingError, "1 or more"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        helpers.assess(**{"model": mlp(), "batches": pairs(), **QUICK, **changes})


def test_a_loss_that_uses_the_original_is_refused_before_it_changes_anything():
    model = mlp()
    with pytest.raises(SettingError, match="model passed to it"):
        helpers.assess(model, pairs(), lambda _, batch: model(batch[0]).sum(), **QUICK)
    assert all(weight.grad is None for weight in model.parameters())

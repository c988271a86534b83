"""The MX and NVFP4 recipes, in the emulated layer and in training."""

import json
import math
from dataclasses import asdict, replace

import pytest
import torch
from engine_checks import SIZE, TASK

import helpers
from benchmarks.experiments import fp4
from helpers import Recipe, fake_quantize
from helpers.analysis.measure import relative_error
from helpers.engines.emulated import EmulatedLinear
from helpers.errors import SettingError
from helpers.numerics import compiled
from helpers.numerics.microscaling import hadamard_matrix
from helpers.numerics.recipes import RECIPES

NAMES = ["mxfp8", "mxfp4", "nvfp4"]


def one_pass(recipe, tokens=64, seed=0):
    torch.manual_seed(0)
    layer = EmulatedLinear(72, 40, bias=False, recipe=recipe)
    x, grad = torch.randn(tokens, 72, requires_grad=True), 1e-5 * torch.randn(tokens, 40)
    torch.manual_seed(seed)
    out = layer(x)
    out.backward(grad)
    return (x, layer.weight, grad), (out, x.grad, layer.weight.grad)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("remedies", [False, True])
def test_blocks_lie_along_the_sum_of_each_matmul(name, remedies):
    recipe = replace(RECIPES[name], stochastic=False, hadamard=remedies, square=remedies)
    (x, w, g), results = one_pass(recipe)
    size, rule = (16, "ocp") if name == "nvfp4" else (32, "up")
    rotation = torch.block_diag(*[hadamard_matrix(size)] * (64 // size))
    rotation = rotation if remedies else torch.eye(64)

    def product(a, b, square=False):
        return (
            fake_quantize(a, name, rule=rule) @ fake_quantize(b, name, rule=rule, square=square).T
        )

    expected = (
        product(x, w, remedies),
        product(g, w.T, remedies),
        product(g.T @ rotation, x.T @ rotation),
    )
    assert max(map(relative_error, results, expected)) < 1e-5


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tokens", [1, 9, 50])
def test_any_number_of_tokens(name, tokens):
    (x, w, g), results = one_pass(name, tokens)
    errors = list(map(relative_error, results, (x @ w.T, g @ w, g.T @ x)))
    assert min(errors) > 0.01 and max(errors) < (0.07 if name == "mxfp8" else 0.35)


@pytest.mark.parametrize(
    ("remedy", "changed"),
    [
        ("stochastic", [False, True, True]),
        ("hadamard", [False, False, True]),
        ("square", [True, True, False]),
    ],
)
def test_each_remedy_touches_only_its_own_matmuls(remedy, changed):
    _, full = one_pass("nvfp4")
    _, without = one_pass(replace(RECIPES["nvfp4"], **{remedy: False}))
    assert [not torch.equal(a, b) for a, b in zip(full, without, strict=True)] == changed


@pytest.mark.parametrize(
    ("layers", "share", "kept"), [(6, 0.15, 1), (2, 0.15, 0), (6, 0, 0), (4, 0.5, 2), (1, 0.9, 0)]
)
def test_the_last_blocks_stay_in_bf16(layers, share, kept):
    recipe = replace(RECIPES["nvfp4"], bf16_share=share)
    model = helpers.build_model(replace(SIZE, layers=layers), "nvfp4", "emulated", recipe=recipe)
    formats = [block.fc2.recipe.forward for block in model.blocks]
    assert formats == ["e2m1"] * (layers - kept) + ["bf16"] * kept
    assert list(model.state_dict()) == list(helpers.build_model(model.size, "fp32").state_dict())


@pytest.mark.parametrize(
    ("precision", "recipe"), [("nvfp4", None), ("mxfp4", None), ("fp8", "mxfp8")]
)
def test_training_follows_fp32_repeats_and_generates(precision, recipe):
    common = {"size": SIZE, "steps": 12, "progress": False}
    run, again = (helpers.train(TASK, precision, "emulated", recipe=recipe, **common) for _ in "ab")
    assert run.label.startswith(f"{precision} · emulated")
    assert run.losses == pytest.approx(again.losses, rel=1e-4)
    assert run.val_loss == pytest.approx(helpers.train(TASK, "fp32", **common).val_loss, rel=0.02)
    assert run.val_loss < 0.9 * math.log(256)
    assert run.generate("abc", max_new_tokens=2).startswith("abc")


def test_a_resumed_run_makes_the_same_random_roundings(tmp_path):
    def interrupt(run):
        if len(run.losses) == 3:
            raise RuntimeError("the power went")

    common = {"size": SIZE, "steps": 5, "eval_every": 2, "progress": False}
    whole = helpers.train(TASK, "nvfp4", "emulated", **common)
    with pytest.raises(RuntimeError, match="power"):
        helpers.train(TASK, "nvfp4", "emulated", out=tmp_path, on_step=interrupt, **common)
    resumed = helpers.train(TASK, "nvfp4", "emulated", out=tmp_path, resume=True, **common)
    assert resumed.losses == pytest.approx(whole.losses, rel=1e-6)
    assert helpers.load_run(tmp_path).model.recipe == RECIPES["nvfp4"]


@pytest.mark.parametrize("name", ["current", "mxfp4", "nvfp4"])
def test_fast_emulation_is_as_far_from_exact_as_the_plain_kind(name, monkeypatch):
    monkeypatch.setattr(compiled, "compiled_in_fp32", lambda: compiled.in_fp32)  # see tests/gpu
    recipe = replace(RECIPES[name], stochastic=False)
    (x, w, g), plain = one_pass(recipe)
    _, fast = one_pass(replace(recipe, compiled=True))
    for a, b, exact in zip(fast, plain, (x @ w.T, g @ w, g.T @ x), strict=True):
        assert relative_error(a, exact) == pytest.approx(relative_error(b, exact), rel=0.05)


def test_each_ablation_differs_from_nvfp4_in_one_setting():
    full = asdict(fp4.CASES["nvfp4"]["recipe"]).items()
    ablations = [case["recipe"] for name, case in fp4.CASES.items() if name.startswith("no-")]
    changes = [[key for key, _ in asdict(recipe).items() - full] for recipe in ablations]
    assert changes == [["stochastic"], ["hadamard"], ["square"], ["bf16_share"]]


def test_recipes_survive_json_and_name_their_precision():
    for recipe in RECIPES.values():
        assert Recipe(**json.loads(json.dumps(asdict(recipe)))) == recipe
    for name, precision in ("mxfp8", "fp8"), ("mxfp4", "mxfp4"), ("naive-fp4", "fp4"):
        assert helpers.build_model(SIZE, "auto", recipe=name).choice.precision == precision


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"scaling": "nvfp4"}, "RECIPES"),
        ({"stochastic": True}, "Leave them out"),
        ({"rule": "ocp"}, "Leave rule out"),
        ({"scaling": "mx", "bf16_share": 1}, "below 1"),
        ({"scaling": "mx", "bf16_share": math.nan}, "below 1"),
        ({"compiled": True}, "'current'"),
    ],
)
def test_a_recipe_refuses_settings_that_would_be_ignored(settings, remedy):
    with pytest.raises(SettingError, match=remedy):
        Recipe(**settings)


@pytest.mark.parametrize(
    ("precision", "engine", "recipe", "remedy"),
    [
        ("fp8", "auto", "nvfp4", "precision='nvfp4'"),
        ("nvfp4", "auto", "delayed", "precision='fp8'"),
        ("fp4", "auto", None, "precision='nvfp4'"),
        ("nvfp4", "torch", None, "'emulated'"),
        ("fp8", "te", Recipe("mx", rule="ocp"), "engine='emulated'"),
    ],
)
def test_a_run_cannot_be_mislabelled(precision, engine, recipe, remedy):
    with pytest.raises(SettingError, match=remedy):
        helpers.build_model(SIZE, precision, engine, recipe=recipe)

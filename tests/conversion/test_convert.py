import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from conversion_checks import ConversionChecks, language_model, mlp
from torch import nn
from torch.nn.utils import parametrizations, prune

import helpers
from helpers import Recipe
from helpers.analysis.measure import relative_error
from helpers.errors import SettingError, UnavailableError


class TestEmulated(ConversionChecks):
    device, engine = "cpu", "emulated"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(nn.Linear):
    pass


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lazy = nn.Embedding(32, 32), nn.LazyLinear(32)
        self.odd, self.wide = nn.Linear(32, 30), nn.Linear(32, 32).double()
        self.doubled, self.named = Doubled(32, 32), Named(32, 32)
        self.normed = parametrizations.spectral_norm(nn.Linear(32, 32))
        self.classifier = nn.Linear(32, 16)
        self.tied, self.borrowed, self.patched, self.shared = (nn.Linear(32, 32) for _ in range(4))
        self.tied.weight, self.again = self.embedding.weight, self.shared
        self.patched.forward = torch.relu

    def forward(self, x):
        x = self.again(self.shared(x.to(self.shared.weight.dtype)))
        return F.linear(x, self.borrowed.weight, self.borrowed.bias)


def test_each_odd_layer_is_left_with_its_reason_and_stops_no_sibling():
    model = Zoo()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    power_iteration = model.normed.parametrizations.weight[0]._u.clone()
    same, report = helpers.convert(model)
    assert same is model and model.again is model.shared
    assert report.converted == ["named", "shared"]
    expected = {
        "lazy": "UninitializedParameter",
        "odd": "32 and 30",
        "wide": "float64",
        "doubled": "forward of its own",
        "normed": "parametrization",
        "classifier": "output head",
        "tied": "tied to embedding.weight",
        "borrowed": "bypasses",
        "patched": "forward of its own",
    }
    assert list(report.left) == list(expected)
    for name, why in expected.items():
        assert why in report.left[name] and why in str(report)
    after = dict(model.named_parameters(remove_duplicate=False))
    assert list(after) == list(parameters) and all(after[n] is parameters[n] for n in after)
    assert torch.equal(model.normed.parametrizations.weight[0]._u, power_iteration)
    assert isinstance(model.named, Named)


def test_what_counts_as_the_head():
    assert helpers.convert(mlp())[1].left == {"2": "output head"}
    assert not helpers.convert(mlp(), keep_head=False)[1].left
    assert not helpers.convert(nn.Sequential(mlp(), mlp()))[1].left
    assert helpers.convert(nn.Sequential(mlp(), mlp(), nn.Linear(32, 16)))[1].left.keys() == {"2"}
    assert not helpers.convert(language_model("llama").model)[1].left
    assert "linear2" in helpers.convert(nn.TransformerEncoderLayer(32, 2, 64))[1].converted
    assert helpers.convert(nn.ReLU())[1].layers == ()


def test_the_courses_own_gpt():
    model, tokens = helpers.build_model("tiny", "fp32").cpu(), torch.randint(256, (2, 9))
    before = model(tokens)
    assert not helpers.convert(model)[1].left
    assert 0 < relative_error(model(tokens), before) < 0.1
    assert not helpers.convert(helpers.build_model("tiny", "fp8", "emulated"))[1].converted


def test_keep_takes_names_patterns_and_parents():
    model = nn.Sequential(mlp(), mlp())
    assert helpers.convert(model, keep="1")[1].converted == ["0.0", "0.2"]
    assert helpers.convert(model, keep=["*.2", "0.0"])[1].converted == ["1.0"]
    assert [type(model[0][0]), type(model[0][2])] == [nn.Linear, nn.Linear]


def test_hooks_pruning_and_an_earlier_optimizer_keep_working():
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda layer, args, out: seen.append(out.shape))
    prune.l1_unstructured(model[0], "weight", 0.5)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].weight_orig.clone()
    assert helpers.convert(model)[1].converted == ["0"]
    model(torch.randn(5, 32)).sum().backward()
    optimizer.step()
    assert seen == [(5, 64)]
    moved = model[0].weight_orig != before
    assert moved.any() and not moved[model[0].weight_mask == 0].any()


def test_a_parametrization_added_later_is_used_and_survives_another_conversion():
    layer, x = helpers.convert(nn.Linear(32, 32))[0], torch.randn(4, 32)
    parametrizations.weight_norm(layer)
    assert 0.005 < relative_error(layer(x), F.linear(x, layer.weight, layer.bias)) < 0.08
    helpers.convert(layer, "fp32")
    assert torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))


def test_fp32_undoes_a_conversion_and_draws_no_random_number():
    model, x = mlp(), torch.randn(3, 32)
    before, state = model(x), torch.get_rng_state()
    assert not torch.equal(helpers.convert(model)[0](x), before)
    assert torch.equal(helpers.convert(model, "fp32")[0](x), before)
    assert helpers.convert(model, "auto")[1].converted == []
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("history", [1, 16])
def test_delayed_scaling_starts_warm_and_then_lags(history):
    layer, _ = helpers.convert(nn.Linear(32, 32, bias=False), recipe=Recipe(history=history))
    x, grad = torch.randn(8, 32), 1e-7 * torch.randn(8, 32)
    with torch.no_grad():
        layer(1e6 * x)  # evaluation must not choose the first scale
    layer(x).backward(grad)
    assert relative_error(layer.weight.grad, grad.T @ x) < 0.1
    assert relative_error(layer(100 * x), F.linear(100 * x, layer.weight)) > 0.9
    assert list(layer.half().state_dict()) == ["weight"]
    assert layer.casts["grad"].scale.isfinite()


@pytest.mark.parametrize(
    ("precision", "recipe", "errors"),
    [
        ("bf16", None, (0.001, 0.005)),
        ("fp8", "block", (0.02, 0.06)),
        ("fp8", "mxfp8", (0.02, 0.06)),
        ("nvfp4", None, (0.08, 0.25)),
        ("mxfp4", None, (0.08, 0.3)),
    ],
)
def test_other_precisions_and_recipes(precision, recipe, errors):
    torch.manual_seed(0)
    plain, x = nn.Linear(64, 96, bias=False), torch.randn(7, 64)
    layer, report = helpers.convert(copy.deepcopy(plain), precision, recipe=recipe)
    layer(x).sum().backward()
    assert report.choice.label.startswith(f"{precision} · emulated")
    assert errors[0] < relative_error(layer(x), plain(x)) < errors[1]
    assert layer.weight.grad.any()


def test_a_model_built_without_memory_can_be_filled_later():
    with torch.device("meta"):
        model, _ = helpers.convert(mlp(), recipe="delayed")
        assert model(torch.empty(3, 32)).shape == (3, 32)
    model.to_empty(device="cpu").load_state_dict(mlp().state_dict())
    x = torch.randn(3, 32)
    assert 0 < relative_error(model(x), mlp()(x)) < 0.08


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "fp7"}, SettingError, "Choose one of"),
        ({"engine": "fast"}, SettingError, "Choose one of"),
        ({"engine": "torch"}, (SettingError, UnavailableError), "engine="),
        ({"engine": "te"}, UnavailableError, "emulated"),
        ({"recipe": "nvfp4"}, SettingError, "precision='nvfp4'"),
        ({"keep": ["0", "nothing"]}, SettingError, "'nothing' matches no linear"),
        ({"keep": 3}, SettingError, "matches no linear"),
    ],
)
def test_bad_settings_change_nothing(options, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        helpers.convert(model, **options)
    assert type(model[0]) is nn.Linear


def test_bad_models_and_inputs():
    with pytest.raises(SettingError, match=r"torch\.nn\.Module"):
        helpers.convert(mlp().state_dict())
    with pytest.raises(SettingError, match="32 values"):
        helpers.convert(mlp())[0](torch.randn(2, 64))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("activation", ["relu", "gelu", torch.tanh])
def test_an_undo_gives_torchs_encoder_its_fast_path_back(activation, nested):
    block = nn.TransformerEncoderLayer(32, 2, 64, activation=activation, batch_first=True)
    plain = nn.TransformerEncoder(block, 2, enable_nested_tensor=nested).eval()
    model = helpers.convert(helpers.convert(copy.deepcopy(plain))[0], recipe="delayed")[0]
    model = helpers.convert(pickle.loads(pickle.dumps(model)), "fp32")[0]
    x, padding = torch.randn(2, 7, 32), torch.arange(7) >= torch.tensor([[7], [3]])
    with torch.no_grad():
        assert torch.equal(*(m(x, src_key_padding_mask=padding) for m in (model, plain)))
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
        assert all(vars(ours)[k] == v for k, v in vars(theirs).items() if isinstance(v, int))


@pytest.mark.parametrize("seed", range(5))
def test_keep_takes_an_exact_name_before_a_pattern(seed):
    draw = random.Random(seed)
    names = {"".join(draw.choices("ab[]*?!-", k=draw.randint(1, 4))) for _ in range(12)}
    names = sorted(names | {"a", "[a]", "?", "a*", "a[0]"})
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in names})
    for name in names:
        assert list(helpers.convert(model, keep=name, keep_head=False)[1].left) == [name]
    kept = helpers.convert(model, keep="a****", keep_head=False)[1].left
    assert list(kept) == [name for name in names if name.startswith("a")]

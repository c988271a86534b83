"""`assess` tries the reader's own step, fairly, and says when it cannot judge."""

import copy
import math
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers as hf
from conversion_checks import mlp
from llama_checks import HEADS, SHAPE, small, tokens, with_lora
from torch import nn

import helpers
from benchmarks.experiments.conversion import predict
from helpers import recorded
from helpers.assessment import options
from helpers.assessment.layer_errors import Call
from helpers.assessment.model_copy import ModelCopy, default_loss, moved
from helpers.assessment.options import blocks_of, estimated
from helpers.assessment.step_cost import Workload
from helpers.conversion.decoder import ChunkedLoss, FusedLayer
from helpers.errors import SettingError
from helpers.hub import enable_checkpointing

BATCHES = list(tokens(shape=(6, 2, 17)))
PAIRS = [(x, x.flip(1)) for x in torch.randn(6, 8, 32, generator=torch.Generator().manual_seed(0))]


def quick(model, batches=BATCHES, **more):
    return helpers.assess(model, batches, **{"steps": 1, "seeds": 2} | more)


def tiny(**changes):
    return small(**{"num_hidden_layers": 1} | changes)


def test_weights_on_the_bf16_grid_learn_alike_in_every_arm():
    model, ids = tiny().bfloat16().float(), BATCHES[0]
    verdict = quick(model, [ids] * 4, steps=4, lr=4e-6)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 4e-6), []
    for _ in range(5):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert verdict.reference[0] == pytest.approx(losses[0] - losses[-1], rel=0.01)
    assert verdict.falls["bf16"][0] == pytest.approx(verdict.reference[0], rel=0.02)
    assert 0.8 < verdict.falls["fp8"][0] / verdict.reference[0] < 1
    curve = verdict.curves["bf16", 0]  # scored in BF16, most of the fall would not show
    assert curve[1] - curve[4] < 0.5 * (losses[0] - losses[3])


@pytest.mark.parametrize("lr", [{}, {"lr": 5e-6}], ids=["the default rate", "a small rate"])
def test_the_default_steps_are_a_fair_trial_of_fused_layers_on_released_weights(lr):
    model = tiny(hidden_size=256, intermediate_size=512, num_attention_heads=4).bfloat16().float()
    verdict = helpers.assess(model, [tokens(shape=(4, 17))] * 4, fuse=True, seeds=2, **lr)
    assert verdict.report.fused and not verdict.lagging
    assert list(verdict.falls["fp8"]) == pytest.approx(verdict.reference, rel=0.05)
    # The matmuls see that progress at its true size. The last update comes after the last loss.
    curve = verdict.curves["fp8", 0]
    assert curve.iloc[0] - curve.iloc[-1] == pytest.approx(0.9 * verdict.reference[0], rel=0.25)


def test_without_master_weights_a_trial_that_learns_nothing_clears_nothing():
    sums = [(x, 0 * y + 1) for x, y in PAIRS]

    def loss(model, batch):
        return (model(batch[0].to(model[0].weight)).float() - batch[1]).square().mean()

    verdict = helpers.assess(mlp().bfloat16(), sums, loss, lr=1e-5, masters=False)
    assert verdict.quality == "unclear" and "FP32 master weights" in " ".join(str(verdict).split())
    verdict = helpers.assess(mlp().bfloat16(), sums, loss, lr=1e-5)
    for side in "bf16", "fp8":
        assert list(verdict.falls[side]) == pytest.approx(verdict.reference, rel=0.1)


@pytest.mark.parametrize("batches", [PAIRS[:2], PAIRS[:1] * 4], ids=["two", "all alike"])
def test_too_little_data_is_no_verdict(batches):
    verdict = quick(mlp(), batches)
    assert verdict.margin == math.inf and verdict.quality == "unclear"
    assert verdict.decision == "no verdict" and "too little data" in verdict.reason
    assert "±" not in str(verdict)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SHAPE | HEADS | {"num_hidden_layers": 1}))


@pytest.mark.parametrize(
    ("model", "batches", "settings", "why"),
    [
        (lambda: nn.Sequential(Doubled(32, 32), Doubled(32, 32)), PAIRS, {}, "forward of its own"),
        (lambda: nn.Sequential(nn.Linear(32, 30), nn.Linear(30, 32)), PAIRS, {}, "multiples of"),
        (lambda: nn.LayerNorm(32), PAIRS, {}, "too few"),
        (mixtral, BATCHES, {"seeds": 3}, "experts"),
        (mlp, PAIRS, {"fuse": True, "seeds": 3}, "nothing could be fused"),
    ],
)
def test_what_cannot_be_converted_is_no_verdict(model, batches, settings, why):
    verdict = quick(model(), batches, **settings)
    assert verdict.decision == "no verdict" and why in verdict.reason


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_trades_time_for_memory(reentrant):
    model = small(num_hidden_layers=4)
    plain = quick(model, tokens_per_step=2**18)
    enable_checkpointing(model, reentrant=reentrant)
    saving = quick(model, tokens_per_step=2**18)
    for way, cost in plain.options.items():
        assert saving.options[way].bf16_mib < 0.6 * cost.bf16_mib
        assert saving.options[way].bf16_ms > 1.1 * cost.bf16_ms


@pytest.mark.parametrize("name", ["gradient", "activation"], ids=["transformers 5.0", "6"])
def test_checkpointing_is_enabled_under_either_name(name):
    calls = []
    enable_checkpointing(SimpleNamespace(**{f"{name}_checkpointing_enable": calls.append}))
    assert calls == [{"use_reentrant": False}]


def test_lora_saves_memory_only_if_fused():
    model = with_lora(tiny().bfloat16())
    assert quick(model).cost.memory_ratio > 1
    fused = quick(model, fuse=True, store_frozen=True)
    assert fused.report.fused and fused.cost.memory_ratio < 0.9
    assert all(weight.dtype != torch.uint8 for weight in model.parameters())


@pytest.mark.parametrize("fuse", [False, True])
def test_a_llama_s_options_are_the_forecast_s(fuse):
    model = tiny()
    verdict = quick(model, fuse=fuse, keep_head="logits" if fuse else True, tokens_per_step=2**16)
    told = helpers.forecast(model, batch=32)
    assert ("fp8-linears" in verdict.options) != fuse
    assert verdict.options["fp8-torchao"].speedup == pytest.approx(told["speed"]["fp8-torchao"])
    assert verdict.options["fp8-fused"].fp8_mib == pytest.approx(1024 * told["gib"]["fp8-fused"])


def test_the_trial_has_the_head_that_convert_gives_though_its_gradient_underflows():
    model = tiny()
    model.lm_head.weight.data *= 50  # a confident model: most probabilities are tiny
    verdict = quick(model, fuse=True)
    assert verdict.layers["underflow"]["lm_head"] > 0.05
    assert verdict.report.converted == helpers.convert(model, fuse=True)[1].converted


def test_a_wide_model_of_any_kind_hears_of_torchao():
    verdict, model = quick(mlp(), PAIRS, seeds=3), ModelCopy(mlp(), None, None)
    for width, best in (768, "bf16"), (4096, "fp8-torchao"):
        work = Workload((Call("0", 16384, width, 4 * width, True, True),), 2**30, 2**30)
        torchao = estimated(model, verdict.report, work, 16384)["fp8-torchao"]
        verdict = replace(verdict, others=(("fp8-torchao", torchao),))
        assert verdict.best == best and ("torchao" in verdict.reason) == (best != "bf16")


def test_the_drop_in_estimate_agrees_with_the_recording():
    """Where the GPU waits for Python, two recordings of the same code can differ by 0.06."""
    rows = pd.DataFrame(recorded.load("conversion")["rows"])
    for (name, size), own in rows.groupby(["model", "tokens"]):
        baseline = own.query("engine == 'torch' and compiled")["step_ms"].item()
        best = baseline / own.query("engine != 'torch'")["step_ms"].min()
        assert predict(name, [size])[size] == pytest.approx(best, abs=0.08)


@pytest.mark.parametrize("fuse", [False, True])
def test_each_timed_step_is_what_it_is_called(monkeypatch, fuse):
    """With a stand-in for the GPU's clock, and for the compiler."""
    ours, seen = ModelCopy(tiny(), default_loss, torch.optim.AdamW, fuse=fuse, keep_head=True), []

    def clock(step, device):
        layer, chunked = ours.model.model.layers[0], isinstance(ours.model, ChunkedLoss)
        kind = "fused" if isinstance(layer, FusedLayer) else type(layer.mlp.up_proj).__name__
        seen.append((kind, bool(layer._compiled_call_impl), chunked))
        return len(seen), 1

    monkeypatch.setattr(options, "time_and_peak", clock)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    costs = options.measured(ours, helpers.convert(tiny(), fuse=fuse)[1], BATCHES[0], 32)
    assert seen[costs["fp8-torchao"].bf16_ms - 1] == ("Linear", True, fuse)
    assert seen[costs["fp8-torchao"].fp8_ms - 1] == ("Float8Linear", True, fuse)
    way, kind = ("fp8-fused", "fused") if fuse else ("fp8-linears", "ConvertedLinear")
    assert seen[costs[way].fp8_ms - 1] == (kind, False, fuse)


def test_a_classifier_can_be_assessed_fused():
    model = hf.LlamaForSequenceClassification(tiny(pad_token_id=0).config)
    batches = [hf.BatchEncoding({"input_ids": x, "labels": x[:, 0] % 2}) for x in BATCHES]
    assert "H100 measurements" in quick(model, batches, fuse=True).cost.source


def test_a_tokenizer_s_batch_moves_and_keeps_its_type():
    batch = hf.BatchEncoding({"input_ids": BATCHES[0], "more": {"ids": [BATCHES[1]]}})
    there = moved(batch, torch.device("meta"))
    assert there.input_ids.is_meta and there.more["ids"][0].is_meta and not batch.input_ids.is_meta


def test_the_blocks_that_get_compiled():
    pairs = nn.ModuleList(nn.ModuleList([mlp(), mlp()]) for _ in range(2))
    model = tiny()
    assert blocks_of(model) == [*model.model.layers] and len(blocks_of(nn.Sequential(pairs))) == 4


@pytest.mark.parametrize(
    "slip",
    [
        lambda model: {"optimizer": lambda _: torch.optim.SGD(model.parameters(), 0.1)},
        lambda model: {"optimizer": torch.optim.SGD(model.parameters(), 0.1)},
        lambda model: {"optimizer": "adamw"},
        lambda model: {"optimizer": lambda _: None},
        lambda model: {"lr": "1e-3"},
        lambda model: {"loss": lambda ours, b: ours(model[1](b[0])).sum()},
        lambda model: {"loss": lambda ours, b: ours(b[0]).sum() + model[0].weight.norm()},
    ],
)
def test_a_slip_is_refused_and_the_original_keeps_its_weights_and_gradients(slip):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32))
    model(PAIRS[0][0]).square().sum().backward()
    before = copy.deepcopy([model.state_dict(), [w.grad for w in model.parameters()]])
    with pytest.raises(SettingError):
        quick(model, PAIRS, **slip(model))
    after = [model.state_dict(), [weight.grad for weight in model.parameters()]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    model(PAIRS[0][0]).sum().backward()  # no guard is left on it


@pytest.mark.parametrize("own_autocast", [False, True])
def test_adapters_on_a_bf16_model_are_scored_in_fp32(own_autocast):
    def loss(model, ids):
        with torch.autocast("cpu", torch.bfloat16, enabled=own_autocast):
            return model(ids, labels=ids).loss

    verdict = quick(with_lora(tiny().bfloat16()), BATCHES[:1] * 4, loss=loss, lr=1e-6)
    assert verdict.falls["bf16"][0] == pytest.approx(verdict.reference[0], rel=0.05)


def test_a_loss_that_needs_16_bits_is_scored_so_with_a_warning():
    def loss(model, batch):
        return model(batch[0].bfloat16()).float().square().mean()

    with pytest.warns(UserWarning, match="not scored in FP32"):
        assert quick(mlp().bfloat16(), PAIRS, loss=loss, masters=False).reference == ()


def test_fusing_is_no_option_for_a_model_that_cannot_be_fused():
    assert "fp8-fused" not in quick(with_lora(tiny(), use_dora=True)).options


def test_experts_that_see_few_tokens_or_none():
    model = nn.ModuleDict({"stem": mlp(), "experts": nn.ModuleList(mlp() for _ in range(4))})

    def loss(model, batch):
        x = model["stem"](batch[0])
        return sum(model["experts"][n](x[n : n + 1]).square().mean() for n in range(3))

    verdict = quick(model, PAIRS, loss=loss)
    assert verdict.cost.tokens == 8 and not verdict.keep and "Worst layer" in str(verdict)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([(x, x) for x in BATCHES], "next token"),
        ([(x, x * 0 + 1) for x in BATCHES], "next token"),
        ([x + 1000 for x in BATCHES], "default loss failed"),
    ],
)
def test_batches_that_the_default_loss_would_misread(batches, message):
    model = tiny()
    with pytest.raises(SettingError, match=message), torch.inference_mode():
        quick(model, batches)

import random

import pytest
import torch
import transformers as hf
from llama_checks import FAMILIES, VISION, small, small_vision, with_lora

import helpers
from helpers import recorded
from helpers.benchmark.cases import LLAMA_SIZES, SEQUENCES
from helpers.benchmark.llama import config_of
from helpers.errors import SettingError
from helpers.experiments.forecast_check import errors
from helpers.serving.costs import Gpu
from helpers.serving.shapes import Shape

LLAMA = config_of(LLAMA_SIZES["llama-8b"])


@pytest.mark.parametrize("unseen", [False, True])
def test_it_agrees_with_the_recorded_steps(unseen):
    found = errors(unseen)
    assert len(found) > 10 and found.notna().all(axis=None)
    assert (found["forecast gib"] / found["gib"] - 1).abs().max() < 0.05
    assert (found["forecast ms"] / found["ms"] - 1).abs().max() < 0.1
    assert (found["forecast speed"] - found["speed"]).abs().max() < 0.07


def test_a_short_step_takes_as_long_as_a_recorded_micro_batch_of_one_chat():
    rows = [row for row in recorded.load("benchmark")["rows"] if row["size"] == "trainer-1b-single"]
    real = {row["case"]: row["step_ms"] / SEQUENCES for row in rows}
    told = helpers.forecast(config_of(LLAMA_SIZES["llama-1b"]), 1, 470)["ms"]
    for way, case in ("bf16", "bf16-compiled"), ("fp8-fused", "fp8-fused"):
        assert told[way] == pytest.approx(real[case], rel=0.15)


def test_a_config_a_folder_and_any_model_give_one_answer(tmp_path, monkeypatch):
    model = small("qwen3")
    model.config.save_pretrained(tmp_path / "saved")
    monkeypatch.setenv("HOME", str(tmp_path))
    before, state = model.config.to_dict(), torch.get_rng_state()
    expected = helpers.forecast(model.config)
    assert torch.equal(state, torch.get_rng_state()) and model.config.to_dict() == before
    for source in tmp_path / "saved", "~/saved", small("qwen3", "meta"), with_lora(model):
        assert helpers.forecast(source).equals(expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_counted_and_has_the_fused_way(family):
    model = small(family)
    matrices = sum(w.numel() for w in model.model.layers.parameters() if w.dim() == 2)
    assert Shape.of(model).block_weights == matrices
    assert "fp8-fused" in helpers.forecast(model).index


@pytest.mark.parametrize("name", VISION)
def test_a_vision_model_is_forecast_by_its_decoder_and_says_so(name):
    config = small_vision(name).config
    whole, text = helpers.forecast(config), helpers.forecast(config.text_config)
    assert whole.pop("estimated").equals(text.pop("estimated") + ", without the vision tower")
    assert whole.equals(text) and "fp8-fused" in whole.index


def test_the_rows_are_the_ways_that_could_run():
    def ways(config=LLAMA, **settings):
        return " ".join(helpers.forecast(config, **settings).index)

    assert ways() == "bf16 fp8-te fp8-torchao fp8-fused"
    assert ways(weights="bf16") == "bf16 bf16-lean fp8-te fp8-torchao fp8-fused fp8-fused-lean"
    assert ways(weights="bf16", lora_rank=8) == "bf16 fp8-torchao fp8-fused"
    assert ways(gpu="A100") == ways(gpu="T4") == ways(hf.GPT2Config()) == "bf16"
    assert ways(small(intermediate_size=100)) == "bf16"
    assert ways(hf.GemmaConfig()) == ways(small(hidden_act="gelu")) == "bf16 fp8-torchao"


def test_it_says_what_it_rests_on_and_what_fits():
    lora = {"batch": 1, "weights": "bf16", "lora_rank": 16}
    on_l4 = helpers.forecast(LLAMA, gpu="L4", **lora)
    assert on_l4["fits"].to_dict() == {"bf16": False, "fp8-torchao": False, "fp8-fused": True}
    assert "data sheet" in on_l4["estimated"]["bf16"]
    assert "H100 measurements" in helpers.forecast(LLAMA)["estimated"]["bf16"]
    assert not helpers.forecast(LLAMA)["fits"].any()
    assert helpers.forecast(LLAMA, gpu=Gpu(999, 1, {"bf16": 100}))["fits"].all()


def test_more_work_never_costs_less_and_checkpointing_trades_time_for_memory():
    draw, shape = random.Random(0), Shape.of(LLAMA)
    for _ in range(20):
        batch, context = draw.randint(1, 16), draw.randint(1, 8192)
        settings = {"weights": draw.choice(["fp32", "bf16"]), "lora_rank": draw.choice([None, 8])}
        less, more = (helpers.forecast(shape, n, context, **settings) for n in (batch, batch + 1))
        assert (more[["gib", "ms"]] >= less[["gib", "ms"]]).all(axis=None)
        saving = helpers.forecast(shape, batch, context, checkpointing=True, **settings)
        plain = less.loc[saving.index]
        assert (saving["gib"] <= plain["gib"]).all() and (saving["ms"] > plain["ms"]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": "no/such/folder"}, "config.json"),
        ({"config": {"hidden_size": 64}}, "transformers config"),
        ({"config": torch.nn.Linear(2, 2)}, "transformers config"),
        ({"config": hf.T5Config()}, "ordinary attention"),
        ({"config": hf.BartConfig()}, "ordinary attention"),
        ({"config": hf.JambaConfig(num_hidden_layers=2)}, "ordinary attention"),
        ({"config": hf.JetMoeConfig(num_hidden_layers=1, pad_token_id=0)}, "ordinary attention"),
        ({"config": hf.LlamaConfig}, "transformers config"),
        ({"config": hf.MambaConfig(num_hidden_layers=1)}, "ordinary attention"),
        ({"config": hf.MixtralConfig(num_hidden_layers=1)}, "mixture of experts"),
        ({"gpu": "H1000"}, "Choose one of"),
        ({"weights": "fp8"}, "Choose one of"),
        ({"batch": 0}, "1 or more"),
        ({"context": 2.5}, "whole number"),
        ({"lora_rank": 0}, "1 or more"),
        *(({name: 10**9}, f"{name} is too large") for name in ("batch", "context", "lora_rank")),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(SettingError, match=message):
        helpers.forecast(**{"config": LLAMA} | changes)

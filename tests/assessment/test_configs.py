"""`forecast` and the serving costs take a config as it is written, or say what is wrong with it."""

import json

import pytest
import torch
import transformers as hf

import helpers
from helpers.errors import SettingError
from helpers.serving import costs
from helpers.serving.precisions import Plan

SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
LLAMA = SIZES | {"model_type": "llama"}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 320}
MIXTRAL = SIZES | {"model_type": "mixtral", "num_key_value_heads": 2}
MIXTRAL |= {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def saved(tmp_path):
    def save(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return tmp_path

    return save


def refused(source, message):
    for estimate in helpers.forecast, lambda model: costs.weight_bytes(Plan(), model):
        with pytest.raises(SettingError, match=message):
            estimate(source)


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "xlm", "electra", "bert-generation", "modernbert", "xlnet", "vit"]
)
def test_an_encoder_is_refused(family, tmp_path):
    (config := hf.AutoConfig.for_model(family)).save_pretrained(tmp_path)
    refused(config, "known for decoders")
    refused(tmp_path, "known for decoders")


def test_a_decoder_that_attends_both_ways_is_an_encoder():
    refused(hf.Gemma3TextConfig(**SIZES, use_bidirectional_attention=True), "known for decoders")
    refused(hf.LlamaConfig(**SIZES, is_causal=False), "known for decoders")


@pytest.mark.parametrize(
    ("values", "name"),
    [
        *((LLAMA, name) for name in SIZES),
        (GPT2, "n_layer"),
        (MIXTRAL, "num_local_experts"),
        (MIXTRAL, "num_experts_per_tok"),
        (LLAMA | {"model_type": "mistral", "num_key_value_heads": 2}, "num_key_value_heads"),
        (LLAMA | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16}, "head_dim"),
    ],
)
def test_a_missing_size_is_not_taken_from_another_model(values, name, saved):
    refused(saved({key: values[key] for key in values if key != name}), f"lacks {name}\\.")


@pytest.mark.parametrize(
    "values",
    [
        LLAMA,  # the key heads and their size follow from the rest
        GPT2 | {"n_positions": 8},
        MIXTRAL,
        {"model_type": "bloom", "n_embed": 96, "n_layer": 2, "n_head": 4, "vocab_size": 320},
        {"model_type": "llava", "text_config": {k: LLAMA[k] for k in LLAMA if k != "vocab_size"}},
    ],
    ids=lambda values: values["model_type"],
)
def test_a_file_with_all_that_transformers_needs_gives_its_real_bytes(values, saved):
    config = hf.AutoConfig.from_pretrained(folder := saved(values)).get_text_config()
    with torch.device("meta"):
        (model := hf.AutoModelForCausalLM.from_config(config)).tie_weights()
    real = 2 * sum(weight.numel() for weight in model.parameters() if weight.dim() > 1)
    assert costs.weight_bytes(Plan(), folder) == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("value", [0, -4, "64", 64.0, 2.5, True, 10**12])
@pytest.mark.parametrize("name", [*SIZES, "num_key_value_heads", "head_dim"])
def test_a_bad_size_is_named(name, value, saved):
    refused(saved(LLAMA | {name: value}), f"config's {name} is .* Give")
    vars(config := hf.LlamaConfig(**SIZES))[name] = value  # transformers 5.0 checks no types
    refused(config, f"config's {name} is .* Give")


@pytest.mark.parametrize("name", SIZES)
def test_a_size_of_none_is_named(name, saved):
    refused(saved(LLAMA | {name: None}), f"config's {name} is None")
    vars(config := hf.LlamaConfig(**SIZES))[name] = None
    refused(config, f"config's {name} is None")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (LLAMA | {"model_type": "qwen2", "num_hidden_layers": 10**12}, "Give 1,000 or less"),
        (GPT2 | {"n_layer": 1001}, "n_layer is too large"),
        ({"model_type": "llava", "text_config": LLAMA | {"hidden_size": 0}}, "hidden_size is 0"),
        (LLAMA | {"num_attention_heads": 5}, "multiple of"),
        (MIXTRAL | {"num_attention_heads": 6}, "multiple of its 6"),
        (LLAMA | {"num_key_value_heads": 3}, "divisor of its 4"),
        (LLAMA | {"num_key_value_heads": 8}, "divisor of its 4"),
        (MIXTRAL | {"num_experts_per_tok": 5}, "num_experts_per_tok is too large"),
        (MIXTRAL | {"num_local_experts": 0}, "experts is 0"),
        (LLAMA | {"hidden_act": "swoosh"}, "swoosh.* wrong or missing value"),
        (LLAMA | {"pad_token_id": 320}, "wrong or missing value"),
        (LLAMA | {"model_type": "alpaca"}, "alpaca"),
        ([], "valid config.json"),
    ],
)
def test_other_bad_files(values, message, saved):
    refused(saved(values), message)

"""The 70B estimate against transformers' Llama and arithmetic, and the roofline experiment."""

import json
import random
from dataclasses import replace

import pytest
import torch

from helpers.errors import SettingError
from helpers.experiments import roofline
from helpers.hub import quiet_transformers
from helpers.serving import costs
from helpers.serving.costs import GPU_COUNTS, GPUS, Assumptions, best, step_seconds, users_that_fit
from helpers.serving.precisions import Plan

IDEAL = Assumptions(1000, 200, 20, 1, 1, 1, 1, 0)
FP8, INT8, FP4 = (Plan(s, s, s) for s in ("fp8-tensor", "int8-row", "nvfp4"))


def test_the_shape_is_llamas():
    with quiet_transformers() as transformers, torch.device("meta"):
        config = transformers.LlamaConfig(
            vocab_size=128256,
            hidden_size=8192,
            intermediate_size=28672,
            num_hidden_layers=80,
            num_attention_heads=64,
            num_key_value_heads=8,
        )
        model = transformers.LlamaForCausalLM(config)
    assert costs.weight_bytes(Plan()) == 2 * sum(
        w.numel() for w in model.parameters() if w.ndim > 1
    )
    assert (
        costs.kv_bytes(Plan()) == 2 * 2 * 80 * model.model.layers[0].self_attn.k_proj.out_features
    )


def test_a_format_is_fast_only_with_both_operands_and_its_tensor_cores():
    plans = [FP8, INT8, FP4, Plan("fp8-row"), Plan("fp8-row", "int8-row")]
    assert {gpu: [costs.arithmetic(gpu, plan) for plan in plans] for gpu in GPUS} == {
        "A100": ["bf16", "int8", "bf16", "bf16", "bf16"],
        "H100": ["fp8", "int8", "bf16", "bf16", "bf16"],
        "B200": ["fp8", "int8", "nvfp4", "bf16", "bf16"],
    }


def test_one_user_waits_for_memory_and_a_crowd_for_arithmetic():
    one, crowd = (step_seconds("H100", 2, Plan(), users, IDEAL) for users in (1, 1000))
    assert one["linear layers"] == pytest.approx(139e9 / (2 * 3.35e12), rel=0.01)
    assert crowd["linear layers"] == pytest.approx(1000 * 2 * 68.5e9 / (2 * 989e12), rel=0.01)
    assert crowd["reading the cache"] == pytest.approx(1000 * 1100 * 327_680 / (2 * 3.35e12))
    assert crowd["new prompts"] == pytest.approx(5 * crowd["linear layers"], rel=0.02)


def test_what_fits():
    assert users_that_fit("H100", 1, Plan(), IDEAL) == 0
    assert users_that_fit("H100", 1, FP8, IDEAL) == int((85.9e9 - 72.65e9) / (1200 * 163_840))
    assert best("A100", Plan(), replace(IDEAL, user_speed=1000)) is None


@pytest.mark.parametrize("seed", range(8))
def test_best_equals_trying_everything(seed):
    draw = random.Random(seed)
    gpu, plan = draw.choice(list(GPUS)), draw.choice([Plan(), FP8, INT8, FP4])
    shares = [draw.uniform(0.7, 1) for _ in range(4)]
    lengths = draw.randint(1000, 9000), draw.randint(100, 9000)
    given = Assumptions(*lengths, draw.uniform(0, 30), *shares, overhead_ms=2)
    rates = [
        users * speed / count
        for count in GPU_COUNTS
        for users in range(1, users_that_fit(gpu, count, plan, given) + 1)
        if (speed := 1 / sum(step_seconds(gpu, count, plan, users, given).values()))
        >= given.user_speed
    ]
    assert best(gpu, plan, given).per_gpu == pytest.approx(max(rates))


def test_bad_input_is_explained():
    for bad, message in [
        (lambda: replace(IDEAL, memory_share=90), "up to 1"),
        (lambda: replace(IDEAL, reply=0), "1 or more"),
        (lambda: replace(IDEAL, user_speed=float("nan")), "Give a number"),
        (lambda: replace(IDEAL, prompt=10**200), "prompt is too large"),
        (lambda: replace(IDEAL, reply=10**9), "reply is too large"),
        (lambda: users_that_fit("H100", 10**400, FP8, IDEAL), "count is too large"),
        (lambda: step_seconds("H100", 10**7, FP8, 1, IDEAL), "count is too large"),
        (lambda: step_seconds("H100", 1, FP8, 10**400, IDEAL), "users is too large"),
        (lambda: costs.Gpu(1e30, 1, {"bf16": 1}), "gib is 1e"),
        (lambda: costs.Gpu(80, 0, {"bf16": 1}), "tb_per_s is 0"),
        (lambda: costs.Gpu(80, 1, {"bf16": "989"}), "without quotes"),
        (lambda: costs.Gpu(80, 1, {"fp8": 1}), "16-bit rate"),
        (lambda: best("T4", FP8, IDEAL), "A100, H100, B200"),
        (lambda: best("H100", Plan(keep=["*"]), IDEAL), "Leave keep out"),
    ]:
        with pytest.raises(SettingError, match=message):
            bad()


def test_the_roofline_covers_decode_to_prefill_in_plain_data():
    result = json.loads(json.dumps(roofline.measure()))
    for precision in {row["precision"] for row in result["rows"]}:
        tokens = [row["tokens"] for row in result["rows"] if row["precision"] == precision]
        assert tokens == [2**power for power in range(len(tokens))] and tokens[-1] >= 128
    assert result["copy_gb_per_s"] > 0 and all(row["us"] > 0 for row in result["rows"])


SMALL = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = SMALL | {"intermediate_size": 96, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", GROUPED | {"tie_word_embeddings": True}),
        ("qwen3", GROUPED | {"head_dim": 32}),
        ("mixtral", GROUPED),
        ("phi3", GROUPED | {"pad_token_id": 0}),
        ("gpt2", SMALL | {"n_positions": 8}),
        ("falcon", SMALL),
    ],
)
def test_any_config_gives_the_bytes_of_its_real_weights_and_cache(kind, settings):
    with quiet_transformers() as transformers:
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        out = model(torch.ones(1, 1, dtype=torch.long), use_cache=True)
    cache = next(value for value in out.values() if isinstance(value, transformers.Cache))
    assert costs.kv_bytes(Plan(), config) == sum(2 * layer.keys.nbytes for layer in cache.layers)
    real = sum(weight.nbytes for weight in model.parameters() if weight.dim() > 1)
    assert costs.weight_bytes(Plan(), config) == pytest.approx(real, rel=0.01)
    assert best("H100", FP8, IDEAL, config).per_gpu > best("H100", FP8, IDEAL).per_gpu


def test_one_user_of_mixtral_reads_only_two_experts_of_eight():
    with quiet_transformers() as transformers:
        mixtral = transformers.MixtralConfig()  # 46.7B weights, of which a token uses 12.9B
    one, crowd = (step_seconds("H100", 2, Plan(), n, IDEAL, mixtral) for n in (1, 64))
    assert one["linear layers"] == pytest.approx(2 * 12.9e9 / (2 * 3.35e12), rel=0.02)
    assert crowd["linear layers"] == pytest.approx(2 * 46.7e9 / (2 * 3.35e12), rel=0.02)

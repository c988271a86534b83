"""Serving plans on a small GPT-2 built from a config, and the acceptance test."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from helpers.errors import DivergedError, SettingError
from helpers.serving import precisions
from helpers.serving.precisions import STORAGE, Plan, applied, quantize
from helpers.serving.pretrained import Pretrained, quiet_transformers
from helpers.serving.scores import Limits, Score, accept, score

WIDTH, HEADS, LAYERS = 64, 2, 2


@pytest.fixture(scope="module")
def lm():
    with quiet_transformers() as transformers:
        torch.manual_seed(0)
        shape = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": 32}
        config = transformers.GPT2Config(
            vocab_size=50, initializer_range=0.1, bos_token_id=None, eos_token_id=None, **shape
        )
        model = transformers.GPT2LMHeadModel(config).eval()
    return Pretrained("small", False, model, None, None, None)


@pytest.fixture
def tokens():
    return torch.randint(50, (4, 16), generator=torch.Generator().manual_seed(1))


def generate(lm, prompt, use_cache):
    return lm.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        use_cache=use_cache,
        max_new_tokens=10,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sharing", ["tensor", "row"])
def test_eight_bit_schemes_equal_real_casts(sharing, seed):
    x = torch.randn(6, 40, generator=torch.Generator().manual_seed(seed)) ** 3
    values = x.numpy()
    largest = np.abs(values).max(axis=1 if sharing == "row" else None, keepdims=True)
    scale = np.float32(448) / largest
    fp8 = (values * scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / scale
    np.testing.assert_allclose(quantize(x, f"fp8-{sharing}"), fp8, rtol=1e-6)
    steps = torch.from_numpy(largest / 127).expand(6, 1).flatten()
    int8 = torch.fake_quantize_per_channel_affine(x, steps, torch.zeros(6).int(), 0, -127, 127)
    torch.testing.assert_close(quantize(x, f"int8-{sharing}"), int8)


@pytest.mark.parametrize("scheme", STORAGE)
def test_zero_rows_stay_zero_and_the_input_is_untouched(scheme):
    x = torch.tensor([[0.0] * 5, [0.3, -1.7, 2.2, 0.01, 5.1]])
    before = x.clone()
    assert quantize(x, scheme)[0].eq(0).all() and quantize(x * 0, scheme).eq(0).all()
    assert torch.equal(x, before)


def test_cached_decoding_equals_uncached(lm, tokens):
    cached, uncached = (generate(lm, tokens[:, :5], use_cache) for use_cache in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, rtol=1e-4, atol=1e-4)


def test_one_pass_stands_for_decoding_from_a_quantized_cache(lm, tokens):
    plan = Plan(kv="int8-row")
    with applied(lm, plan):
        output = generate(lm, tokens[:, :5], use_cache=True)
    decoded, text = torch.stack(output.logits, 1), output.sequences[:, :-1]
    gap = (precisions.logits(lm, plan, text)[:, 4:] - decoded).abs().median()
    assert gap < 0.01 * (lm.logits(text)[:, 4:] - decoded).abs().median()


def test_keys_and_values_are_rounded_by_head_and_queries_are_not(lm, tokens):
    layer, x = lm.linears()["blocks.1.qkv"], torch.randn(2, 3, WIDTH).bfloat16().float()
    with torch.no_grad(), applied(lm, Plan(kv="int8-row")):
        got, exact = layer(x), layer.forward(x)  # forward() runs no hooks
    assert torch.equal(got[..., :WIDTH], exact[..., :WIDTH])
    for start in range(WIDTH, 3 * WIDTH, WIDTH // HEADS):
        head = slice(start, start + WIDTH // HEADS)
        assert torch.equal(got[..., head], quantize(exact[..., head], "int8-row"))


def test_a_layer_follows_the_plan_unless_it_is_kept(lm):
    x = torch.randn(3, WIDTH)
    schemes = {"blocks.0.fc1": ("int8-row", "nvfp4"), "blocks.1.fc1": ("bf16", "bf16")}
    for name, (weights, activations) in schemes.items():
        layer = lm.linears()[name]
        rows = quantize(layer.weight.detach().T, weights)
        expected = torch.nn.functional.linear(quantize(x, activations), rows, layer.bias)
        with applied(lm, Plan("int8-row", "nvfp4", keep=["blocks.1.*"])):
            torch.testing.assert_close(layer(x), expected)


def test_the_model_is_restored_even_after_an_error(lm, tokens):
    before = lm.logits(tokens)
    with pytest.raises(KeyboardInterrupt), applied(lm, Plan("nvfp4", "mxfp4", "fp8-row")):
        assert not torch.allclose(lm.logits(tokens), before, atol=1e-2)
        raise KeyboardInterrupt
    with pytest.raises(SettingError, match="No layer matches 'fc2'"):
        precisions.logits(lm, Plan("nvfp4", keep=["fc2"]), tokens)
    assert torch.equal(lm.logits(tokens), before)


def test_bytes_count_values_and_scales(lm):
    whole = 2 * sum(weight.numel() for weight in lm.model.parameters())
    linear, rows = LAYERS * 12 * WIDTH**2, LAYERS * 9 * WIDTH
    assert precisions.weight_bytes(lm, Plan(activations="nvfp4")) == whole
    assert precisions.weight_bytes(lm, Plan("nvfp4", keep=["*"])) == whole
    assert precisions.weight_bytes(lm, Plan("int8-row")) == whole - linear + 4 * rows
    assert precisions.weight_bytes(lm, Plan("nvfp4")) == whole - linear * (16 - 4.5) / 8
    assert precisions.kv_bytes(lm, Plan()) == 2 * LAYERS * WIDTH * 2
    assert precisions.kv_bytes(lm, Plan(kv="fp8-row")) == 2 * LAYERS * (WIDTH + 4 * HEADS)


def test_score_agrees_with_transformers_and_torch(lm, tokens):
    plan = Plan("mxfp4", "mxfp4")
    reference, candidate = lm.logits(tokens), precisions.logits(lm, plan, tokens)
    before = lm.model(tokens, labels=tokens).loss.item()
    with applied(lm, plan):
        after = lm.model(tokens, labels=tokens).loss.item()
    p, q = (torch.distributions.Categorical(logits=x) for x in (reference, candidate))
    kl = torch.distributions.kl_divergence(p, q).mean(1).numpy()
    result = score(reference, candidate, tokens)
    assert result.perplexity == pytest.approx(math.exp(after), rel=1e-5)
    assert result.rise == pytest.approx(math.expm1(after - before), abs=1e-5)
    assert (result.kl, result.kl_error) == pytest.approx((kl.mean(), kl.std(ddof=1) / 2), rel=1e-4)
    assert result.top1 == (reference.argmax(-1) == candidate.argmax(-1)).float().mean()


GOOD = Score(20, rise=0, rise_error=0.002, kl=0.01, kl_error=0.002, top1=0.95, top1_error=0.01)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "pass"),
        ({"rise": -0.2}, "pass"),
        ({"rise": 0.008}, "unsure (perplexity)"),
        ({"kl": 0.022}, "unsure (KL)"),
        ({"kl": math.nan}, "unsure (KL)"),
        ({"kl": math.inf, "kl_error": math.nan}, "fail (KL)"),
        ({"rise": 0.008, "top1": 0.87}, "fail (top-1)"),
        ({"rise": 0.02, "kl": 0.03}, "fail (perplexity, KL)"),
    ],
)
def test_only_a_clear_pass_is_true(change, expected):
    verdict = accept(replace(GOOD, **change), Limits(rise=0.01, kl=0.02, top1=0.9))
    assert (str(verdict), bool(verdict)) == (expected, expected == "pass")


def test_bad_input_is_explained(tokens):
    logits = torch.zeros(*tokens.shape, 50)
    for bad, message in [
        (lambda: Plan(kv="fp8"), "fp8-tensor"),
        (lambda: Plan(keep="*.fc2"), "list"),
        (lambda: Limits(0.01, 0.01, 90), "top1 from 0 to 1"),
        (lambda: score(logits, logits[:2], tokens), "same"),
        (lambda: score(logits[:1], logits[:1], tokens[:1]), "sequences"),
    ]:
        with pytest.raises(SettingError, match=message):
            bad()
    with pytest.raises(DivergedError):
        score(logits, logits * math.nan, tokens)


def test_a_plan_keeps_an_exact_name_before_a_pattern():
    names = ["a[0]", "a0", "a?", "a*", "b"]
    for keep, kept in [*((name, [name]) for name in names), ("a[0?]", ["a0", "a?"])]:
        schemes = Plan("fp8-row", keep=[keep]).schemes(names)
        assert [name for name in names if schemes[name][0] == "bf16"] == kept

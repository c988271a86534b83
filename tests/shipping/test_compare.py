"""`compare` and `score(mask=)`, against sums that are taken one token at a time."""

import math
import weakref
from dataclasses import astuple

import numpy as np
import pytest
import torch
import transformers as hf
from llama_checks import SHAPE, fused, small, tokens, with_lora
from scipy.special import rel_entr, softmax
from torch import nn

import helpers
from helpers.errors import DivergedError, SettingError
from helpers.serving.scores import Limits, accept, score
from helpers.shipping import comparison, tally

LENGTHS = [9, 2, 14, 1, 6]
TEXTS = [tokens(shape=(length,), seed=length) for length in LENGTHS]


def gpt2(seed):
    """Its positions are absolute, so padding on the left would move them."""
    torch.manual_seed(seed)
    shape = {"n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": 272, "initializer_range": 0.2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**shape, bos_token_id=None, eos_token_id=None))


@pytest.fixture(scope="module", params=["gpt2", "mistral"])
def pair(request):
    if request.param == "gpt2":
        return gpt2(0).eval(), gpt2(1).eval()
    return small("mistral").eval(), with_lora(small("mistral"), lora_alpha=1).eval()


def padded(texts, side="right"):
    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    masks = [torch.ones_like(text) for text in texts]
    return hf.BatchEncoding({"input_ids": pad(texts), "attention_mask": pad(masks)})


def mean_and_error(groups):
    """Of all the values, with the textbook error for a sample of clusters of unequal size."""
    groups = [np.array(group, float) for group in groups if len(group)]
    values, k = np.concatenate(groups), len(groups)
    residuals = np.array([(group - values.mean()).sum() for group in groups])
    return values.mean(), math.sqrt(k / (k - 1) * (residuals**2).sum()) / len(values)


@torch.no_grad()
def by_hand(pair, texts, skip=0):
    rows = []
    for text in texts:
        p, q = (softmax(model(text[None]).logits[0, skip:].double().numpy(), 1) for model in pair)
        before, after = (-np.log(x[range(len(x) - 1), text[skip + 1 :].tolist()]) for x in (p, q))
        rows.append([after, after - before, rel_entr(p, q).sum(1), p.argmax(1) == q.argmax(1)])
    (loss, _), (gap, error), kl, top1 = map(mean_and_error, zip(*rows, strict=True))
    expected = math.exp(loss), math.expm1(gap), math.exp(gap) * error, *kl, *top1
    return pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_the_score_does_not_depend_on_how_the_texts_are_batched(pair, monkeypatch):
    right, expected = padded(TEXTS), by_hand(pair, TEXTS)
    places = torch.cat([torch.arange(length) for length in LENGTHS])
    for batches in [
        TEXTS,
        right,
        [padded(TEXTS[:2], "left"), dict(padded(TEXTS[2:], "left"))],
        (text[None].int() for text in TEXTS),
        [{"input_ids": text.tolist()} for text in TEXTS],
        {**right, "labels": right.input_ids.where(right.attention_mask == 1, -100)},
        {"input_ids": torch.cat(TEXTS)[None], "position_ids": places[None]},
        [right, {"input_ids": tokens(), "attention_mask": tokens() < 0}],
    ]:
        assert astuple(helpers.compare(*pair, batches)) == expected
    monkeypatch.setattr(comparison, "CHUNK", 4)
    monkeypatch.setattr(tally, "ROWS", 3)
    assert astuple(helpers.compare(*pair, right)) == expected


def test_a_prompt_without_labels_is_read_but_not_scored(pair):
    ids = tokens(shape=(3, 12))
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(12) > 4, -100)}
    result = helpers.compare(*pair, batch)
    assert astuple(result) == by_hand(pair, ids, skip=4)
    assert result.perplexity == pytest.approx(pair[1](**batch).loss.exp().item(), rel=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_score_ignores_whatever_lies_under_the_padding(pair, side):
    def pad(model):
        rows = [model(text[None]).logits[0] for text in TEXTS]
        return nn.utils.rnn.pad_sequence(rows, True, math.nan, side)

    batch = padded(TEXTS, side)
    ids = batch.input_ids.where(batch.attention_mask == 1, 9999)
    assert astuple(score(*map(pad, pair), ids, mask=batch.attention_mask)) == by_hand(pair, TEXTS)


def test_one_sequence_is_scored_but_never_passes():
    result = helpers.compare(small(), small(), TEXTS[0])
    assert (result.kl, result.top1, result.kl_error) == (0, 1, math.inf)
    assert accept(result, Limits(1, 1, 0)).outcome == "unsure"


def test_training_mode_is_off_inside_and_is_put_back():
    reference = gpt2(0).train()  # it has dropout
    candidate = torch.compile(gpt2(0).train(), backend="eager")
    reference.transformer.ln_f.eval()
    modes = [module.training for model in (reference, candidate) for module in model.modules()]
    assert helpers.compare(reference, candidate, TEXTS).kl == 0
    with pytest.raises(SettingError):
        helpers.compare(reference, candidate, [*TEXTS, "text"])
    assert modes == [m.training for model in (reference, candidate) for m in model.modules()]


def test_a_fused_model_and_a_model_that_returns_bare_logits():
    assert 0 < helpers.compare(small(), fused(small()), TEXTS).kl < 0.01
    bigram = nn.Embedding(272, 272)
    assert astuple(helpers.compare(bigram, bigram, padded(TEXTS)))[1:] == (0, 0, 0, 0, 1, 0)


def test_only_a_chunk_of_logits_is_ever_alive(monkeypatch):
    monkeypatch.setattr(comparison, "CHUNK", 8)
    model, alive, most = small(), weakref.WeakSet(), []

    def count(head, args, logits):
        alive.add(logits.untyped_storage())
        most.append(sum(storage.nbytes() for storage in alive))

    model.lm_head.register_forward_hook(count)
    helpers.compare(model, model, (tokens(shape=(2, 20), seed=seed) for seed in range(3)))
    assert max(most) == 2 * 8 * 272 * 4 and len(most) == 3 * 2 * 3 * 2


def test_bad_input_is_explained():
    model, ids = small(), tokens(shape=(2, 5))
    for candidate, batches, message in [
        (model, [], "no token to predict"),
        (model, ids[:, :1], "no token to predict"),
        (model, {"input_ids": ids, "labels": ids * 0 - 100}, "no token to predict"),
        (model, ["some text"], "tokenizer"),
        (model, None, "tokenizer"),
        (model, [{"text": ids}], "input_ids"),
        (model, {"input_ids": [[1, 2], [3]]}, "padding=True"),
        (model, ids / 7, "whole numbers"),
        (model, ids + 272, "vocabulary"),
        (model, {"input_ids": ids, "attention_mask": ids}, "a 0 for each"),
        (model, {"input_ids": ids, "attention_mask": ids[:1] > 0}, "shape"),
        (model, {"input_ids": ids, "labels": ids[:, 1:]}, "shape"),
        (small(vocab_size=288), ids, "same vocabulary"),
        (model.model, ids, "with its head"),
        (hf.BertForMaskedLM(hf.BertConfig(**SHAPE, num_attention_heads=2)), ids, "masked tokens"),
        (small().to("meta"), ids, "Load its weights"),
        ("a/folder", ids, "is a str"),
    ]:
        with pytest.raises(SettingError, match=message):
            helpers.compare(model, candidate, batches)
    model.lm_head.weight.data[0] = math.nan
    with pytest.raises(DivergedError):
        helpers.compare(small(), model, ids)


YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 8,
}
CONTEXTS_OF_16 = {
    "learned positions": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=16, n_head=2, n_layer=1, vocab_size=272, n_positions=16)
    ),
    "a rotation": lambda: small(max_position_embeddings=16),
    "a scaled rotation": lambda: small(max_position_embeddings=8, rope_parameters=dict(YARN)),
    "adapters": lambda: with_lora(small(max_position_embeddings=16)),
    "the GPT": lambda: helpers.build_model(
        precision="fp32", size=helpers.get_size("tiny", context=16)
    ),
}


@pytest.mark.parametrize("make", CONTEXTS_OF_16.values(), ids=CONTEXTS_OF_16)
def test_a_sequence_past_either_model_s_context_is_refused(make):
    model, ids = make().train(), tokens(shape=(2, 17)) % 256
    padded = {"input_ids": ids, "attention_mask": (torch.arange(17) > 0).expand(2, -1)}
    assert helpers.compare(model, model, padded).kl == 0
    for pair in (model, small()), (small(), model):
        with pytest.raises(SettingError, match="17 tokens.*holds 16.*max_length=16"):
            helpers.compare(*pair, ids)
    assert all(module.training for module in model.modules())

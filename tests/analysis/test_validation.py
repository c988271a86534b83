import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import helpers
from helpers.analysis.validation import (
    compare_logits,
    exact_continuation,
    half_interval,
    held_out_logits,
    perplexity,
    twin,
)
from helpers.errors import DivergedError, SettingError

SIZE = helpers.Size(width=32, layers=1, heads=2, context=16, batch=4, lr=1e-3)
TASK = helpers.reversal_task(400)


@pytest.fixture(scope="module")
def model():
    recipe = helpers.Recipe(margin=1, history=4)
    return helpers.train(TASK, "fp8", "emulated", SIZE, 30, recipe=recipe, progress=False).model


@pytest.mark.parametrize("seed", range(5))
def test_kl_matches_torch_distributions(seed):
    generator = torch.Generator().manual_seed(seed)
    p, q = 3 * torch.randn(2, 4, 7, 50, generator=generator)
    expected = kl_divergence(Categorical(logits=p), Categorical(logits=q)).mean().item()
    assert compare_logits(p, q).kl == pytest.approx(expected, rel=1e-5)
    shifted = compare_logits(p, p + 5)
    assert 0 <= shifted.kl < 1e-6 and shifted.top1 == 1


def test_agreement_by_hand():
    p = torch.tensor([[0.75, 0.25, 0.0], [0.75, 0.25, 0.0]]).log()
    q = torch.tensor([[0.75, 0.25, 0.0], [0.25, 0.75, 0.0]]).log()
    found = compare_logits(p, q)
    assert found.top1 == 0.5
    assert found.kl == pytest.approx(math.log(3) / 4)


def test_bad_logits_are_refused():
    with pytest.raises(SettingError, match="same tokens"):
        compare_logits(torch.zeros(3, 5), torch.zeros(1, 5))
    with pytest.raises(SettingError, match="at least one"):
        compare_logits(torch.zeros(0, 5), torch.zeros(0, 5))
    with pytest.raises(DivergedError, match="not finite"):
        compare_logits(torch.zeros(1, 2), torch.tensor([[0.0, math.nan]]))


def test_exact_continuation_wants_every_byte(model):
    prompts = ["abc", "d", "efghi", "jk"]
    texts = helpers.generate(model, prompts, 4)
    answers = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
    assert exact_continuation(model, prompts, answers) == 1
    answers[0], answers[1] = answers[0][:3] + "#", answers[1][:2]
    assert exact_continuation(model, prompts, answers) == 0.75
    for bad in ([], []), (prompts, answers[:1]), (["a"], [""]):
        with pytest.raises(SettingError, match="answer for each"):
            exact_continuation(model, *bad)


def test_a_model_that_knows_nothing_has_the_perplexity_of_the_vocabulary():
    blank = helpers.build_model(SIZE, "fp32")
    torch.nn.init.zeros_(blank.embedding.weight)
    assert perplexity(blank, TASK) == pytest.approx(256, rel=1e-5)


def test_an_fp8_twin_predicts_the_same_and_shares_nothing(model):
    copy, before = twin(model, "fp8", "emulated"), held_out_logits(model, TASK)
    assert copy.recipe == model.recipe
    assert torch.equal(held_out_logits(copy, TASK), before)
    with torch.no_grad():
        for tensor in *copy.parameters(), *copy.buffers():
            tensor.zero_()
    assert torch.equal(held_out_logits(model, TASK), before)


def test_a_twin_in_another_precision_is_close_but_not_equal(model):
    exact = twin(model, "fp32")
    found = compare_logits(held_out_logits(exact, TASK), held_out_logits(model, TASK))
    assert exact.choice.precision == "fp32" and 0 < found.kl < 1e-3


def test_a_twin_never_runs_on_unmeasured_scales(model):
    exact = twin(model, "fp32")
    for source, recipe in (exact, None), (model, helpers.Recipe(forward="e5m2")):
        with pytest.raises(SettingError, match="prime_on"):
            twin(source, "fp8", "emulated", recipe=recipe)
    primed = twin(exact, "fp8", "emulated", prime_on=TASK)
    largest = exact.block(0).fc1.weight.abs().max().item()
    assert primed.scales()["blocks.0.fc1.weight"].scale.item() == pytest.approx(448 / largest)


def test_a_twin_that_needs_a_scale_the_model_lacks_names_the_remedy(monkeypatch):
    """The fused engine has one scale more than the others."""
    model = helpers.build_model("tiny", "fp8", "emulated")
    fewer = dict(list(model.scales().items())[1:])
    monkeypatch.setattr(model, "scales", lambda: fewer)
    with pytest.raises(ValueError, match="Pass prime_on=data"):
        twin(model, "fp8", "emulated")


@pytest.mark.parametrize("count", [2, 3, 10])
def test_the_interval_covers_the_true_mean_19_times_in_20(count):
    samples = torch.randn(2000, count, generator=torch.Generator().manual_seed(0))
    covered = [abs(row.mean()) < half_interval(row.tolist()) for row in samples]
    assert sum(covered) / len(covered) == pytest.approx(0.95, abs=0.015)

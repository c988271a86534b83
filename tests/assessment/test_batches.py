"""How `assess` reads batches: it scores each as it was meant, or names the one that is wrong."""

import math
import random

import numpy as np
import pytest
import torch
from conversion_checks import mlp
from llama_checks import small, tokens
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import helpers
from helpers.assessment.model_copy import default_loss
from helpers.errors import DivergedError, SettingError

QUICK = {"steps": 1, "seeds": 2}
IDS = list(tokens(shape=(4, 2, 9)))
PAIRS = [(x, x.flip(1)) for x in torch.randn(4, 8, 32, generator=torch.Generator().manual_seed(0))]


def test_a_regression_that_is_exactly_right_has_no_loss():
    model = nn.Sequential(mlp(), nn.Linear(32, 1))
    batches = [(x, model(x)[:, 0].detach()) for x, _ in PAIRS]
    assert helpers.assess(model, batches, **QUICK).start["bf16"] < 1e-12


@pytest.mark.parametrize("seed", range(10))
def test_axes_of_size_one_and_flat_targets_change_no_loss(seed):
    draw = np.random.default_rng(seed)
    shape = draw.integers(1, 4, draw.integers(1, 4)).tolist()

    def padded(array, end):
        return torch.tensor(np.expand_dims(array, draw.integers(end + 1)))

    out, values = draw.normal(size=(2, *shape))
    scores, classes = draw.normal(size=(*shape, 5)), draw.integers(5, size=shape)
    chosen = np.take_along_axis(scores, classes[..., None], -1)[..., 0]
    for outputs, targets, expected in [
        (out, values, ((out - values) ** 2).mean()),
        (scores, classes, (np.log(np.exp(scores).sum(-1)) - chosen).mean()),
    ]:
        for given in padded(targets, len(shape)), torch.tensor(targets.ravel()):
            found = default_loss(nn.Identity(), (padded(outputs, len(shape)), given))
            assert found.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("outputs", "targets"),
    [
        ((4, 4), torch.zeros(4)),
        ((4, 1), torch.zeros(4, 3)),
        ((4, 3), torch.zeros(3, 4)),
        ((4, 1), torch.zeros(())),
        ((4, 1), torch.zeros(4).long()),  # one class, whose loss is always 0
        ((4,), torch.zeros(4).long()),
        ((2, 3, 5), torch.zeros(3, 2).long()),
    ],
)
def test_targets_that_do_not_fit_are_refused(outputs, targets):
    with pytest.raises(SettingError, match="do not fit"):
        default_loss(nn.Identity(), (torch.zeros(outputs), targets))


def labelled(ids, labels=None):
    return {"input_ids": ids, "labels": ids if labels is None else labels}


def own_loss(model, ids):
    return nn.functional.cross_entropy(model(ids[:, :-1]).logits.mT, ids[:, 1:])


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        *((form(IDS[0][:, :1]), "has only one token") for form in (labelled, torch.clone)),
        *((form(IDS[0][:0]), "is empty") for form in (labelled, torch.clone)),
        *((empty, "is empty") for empty in (IDS[0][:, :0], {}, [])),
        (labelled(IDS[0], 0 * IDS[0] - 100), "has no label"),
        (labelled(IDS[0], IDS[0].masked_fill(torch.arange(9) > 0, -100)), "has no label"),
        (IDS[0] + 1000, r"\(index out of range"),
    ],
)
def test_a_bad_batch_of_tokens_is_named_wherever_it_is(bad, message, place):
    with pytest.raises(SettingError, match=f"(?i)batch {place} {message}"):
        helpers.assess(small(), [*IDS[:place], bad, *IDS[place:]], **QUICK)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (IDS[0][:, :1], SettingError, "Batch 4 has only one token"),
        (IDS[0][:0], SettingError, "Batch 4 is empty"),
        (IDS[0] + 1000, IndexError, "failed on batch 4"),
    ],
)
def test_a_bad_batch_is_named_under_any_loss(bad, error, message):
    with pytest.raises(error, match=message):
        helpers.assess(small(), [*IDS, bad], own_loss, **QUICK)


@pytest.mark.parametrize(
    ("factor", "message"),
    [(math.nan, "Batch 4 holds NaN"), (1e30, "loss of batch 4 is not finite")],
)
def test_a_batch_with_no_finite_loss_is_named(factor, message):
    with pytest.raises(DivergedError, match=message):
        helpers.assess(mlp(), [*PAIRS, (PAIRS[0][0], factor * PAIRS[0][1])], **QUICK)


def test_a_batch_without_labels_is_refused():
    with pytest.raises(SettingError, match="no labels"):
        helpers.assess(small(), [{"input_ids": ids} for ids in IDS], **QUICK)


def test_one_token_with_its_next_token_is_a_batch():
    batches = [(ids[:, :1], ids[:, 1:2]) for ids in IDS]
    assert helpers.assess(small(), batches, **QUICK).start["bf16"] > 4


class Noisy(list):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random() + np.random.rand() + torch.rand(()), y


@pytest.mark.parametrize("owner", ["torch", "loader", "sampler", "batch sampler"])
def test_a_loader_and_a_loss_that_draw_leave_every_random_state_as_it_was(owner):
    data, own = Noisy(zip(*torch.randn(2, 32, 32), strict=True)), torch.Generator().manual_seed(1)
    sampler = RandomSampler(data, generator=own)
    settings = {
        "torch": {"batch_size": 8, "shuffle": True},
        "loader": {"batch_size": 8, "shuffle": True, "generator": own},
        "sampler": {"batch_size": 8, "sampler": sampler},
        "batch sampler": {"batch_sampler": BatchSampler(sampler, 8, False)},
    }[owner]

    def loss(model, batch):
        return default_loss(model, batch) * (1 + random.random() + np.random.rand())

    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5), own.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(()), torch.rand((), generator=own)

    model, loader = mlp(), DataLoader(data, **settings)
    assert draws(lambda: helpers.assess(model, loader, loss, **QUICK)) == draws(lambda: None)


def test_the_halves_of_a_pair_share_the_draws_of_python_and_numpy():
    def loss(model, batch):
        return default_loss(model, batch) + 100 * (random.random() + np.random.rand())

    curves = helpers.assess(mlp(), PAIRS, loss, **QUICK).curves
    assert (curves["fp8"] - curves["bf16"]).abs().max(axis=None) < 0.1

"""Scores for a trained model: against known answers, and against a reference model."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from helpers.data.batches import Data, as_data
from helpers.errors import DivergedError, SettingError, explain_out_of_memory
from helpers.model.generation import MOST_PROMPTS, as_texts, generate
from helpers.model.gpt import GPT, as_gpt, build_model
from helpers.numerics.recipes import Recipe
from helpers.training.loop import evaluate
from helpers.training.run import Run


def exact_continuation(model: GPT | Run, prompts: Iterable[str], answers: Iterable[str]) -> float:
    """The share of prompts whose greedy continuation is the answer, byte for byte."""
    prompts, answers = as_texts("prompts", prompts), list(islice(answers, MOST_PROMPTS + 1))
    if not prompts or len(prompts) != len(answers) or not all(answers):
        raise SettingError(
            f"There are {len(prompts)} prompts and {len(answers)} answers. "
            "Give at least one prompt, and a non-empty answer for each."
        )
    texts = generate(model, prompts, max(len(answer.encode()) for answer in answers))
    triples = zip(texts, prompts, answers, strict=True)
    return sum(text.startswith(prompt + answer) for text, prompt, answer in triples) / len(prompts)


def perplexity(model: GPT | Run, data: Data) -> float:
    """Per byte of the validation text: the model is as unsure as a fair choice of this many."""
    return math.exp(evaluate(model, data))


@dataclass(frozen=True)
class Agreement:
    kl: float  # the mean of KL(reference || candidate) over positions, in nats
    top1: float  # the share of positions at which both rank the same token first


def compare_logits(reference: Tensor, candidate: Tensor) -> Agreement:
    """How far the candidate's predictions are from the reference's. Both are [..., vocabulary]."""
    kl = kl_divergence(reference, candidate)
    same = reference.argmax(-1).cpu() == candidate.argmax(-1).cpu()
    return Agreement(kl.mean().item(), same.double().mean().item())


def kl_divergence(reference: Tensor, candidate: Tensor) -> Tensor:
    """KL(reference || candidate) at each position, in nats. A logit of -inf rules its token out."""
    if reference.shape != candidate.shape or not reference.numel():
        raise SettingError(
            f"The logits have shapes {list(reference.shape)} and {list(candidate.shape)}. "
            "Run both models on the same tokens, and on at least one."
        )
    log_p = reference.detach().float().log_softmax(-1)
    log_q = candidate.detach().to(log_p).log_softmax(-1)
    if log_p.isnan().any() or log_q.isnan().any():
        raise DivergedError("The logits are not finite. Check the model's weights and scales.")
    p = log_p.exp()
    # Rounding can leave the sum a hair below zero when the two are nearly the same.
    return torch.where(p > 0, p * (log_p - log_q), 0.0).sum(-1).clamp(min=0)


def half_interval(values: Collection[float]) -> float:
    """Half of Student's 95% interval for the mean: 4.3 standard errors for three values."""
    from scipy import stats  # slow to import

    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(list(values)))


def held_out_logits(model: GPT | Run, data: Data, batches: int = 4) -> Tensor:
    """Logits [positions, 256] on validation text, where every model is given the same bytes."""
    model, data = as_gpt(model), as_data(data)
    with model.evaluating(), explain_out_of_memory("collecting logits", "Ask for fewer batches."):
        inputs = [tokens for tokens, _ in data.val_batches(model.size, batches)]
        return torch.cat([model(tokens.to(model.device)).flatten(0, 1) for tokens in inputs])


def twin(
    model: GPT | Run,
    precision: str,
    engine: str = "auto",
    *,
    recipe: str | Recipe | None = None,
    prime_on: Data | None = None,
) -> GPT:
    """A copy of the model's weights in another precision or engine.

    An FP8 twin of an FP8 model inherits its recipe and its scales. With `prime_on`, or from a model
    that has no scales, delayed scaling measures new ones on a training batch of that data.
    """
    model = as_gpt(model)
    if recipe is None and precision == model.choice.precision:
        recipe = model.recipe
    copy = build_model(model.size, precision, engine, recipe=recipe)
    copy.load_state_dict(model.state_dict())
    copy.train(model.training)
    if not copy.scales():
        return copy
    if prime_on is not None:
        tokens, targets = as_data(prime_on).batch(copy.size)
        copy.prime_scales(tokens.to(copy.device), targets.to(copy.device))
    elif copy.recipe == model.recipe and copy.scales().keys() <= (sources := model.scales()).keys():
        for name, state in copy.scales().items():
            state.scale.copy_(sources[name].scale)
            state.history.copy_(sources[name].history)
    else:
        raise SettingError(
            "The twin uses delayed scaling, and the model does not have the scales that it needs. "
            "Pass prime_on=data to measure them."
        )
    return copy

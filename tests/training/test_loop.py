import math
from collections import Counter

import pytest
import torch
from engine_checks import SIZE, TASK
from hypothesis import given, settings
from hypothesis import strategies as st

import helpers
from helpers.data.batches import Data
from helpers.errors import CourseError, DivergedError, SettingError, explain_out_of_memory
from helpers.training.optimizers import learning_rate
from helpers.training.step import TrainStep


def train(data=TASK, **changes):
    settings = {"engine": "emulated", "size": SIZE, "steps": 6, "progress": False}
    return helpers.train(data, **settings | changes)


@pytest.fixture(scope="module")
def run():
    return train(steps=20)


def test_a_seed_fixes_the_run_and_spares_the_callers_random_state():
    size = helpers.get_size(SIZE, dropout=0.2)
    state = torch.get_rng_state()
    first = train(size=size, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert train(size=size, seed=1).losses == pytest.approx(first.losses, rel=1e-6)
    assert train(size=size, seed=2).losses != pytest.approx(first.losses, rel=1e-4)


def test_evaluating_more_often_does_not_change_training():
    size = helpers.get_size(SIZE, dropout=0.2)
    often, once = (train(size=size, eval_every=n) for n in (1, 100))
    assert often.losses == pytest.approx(once.losses, rel=1e-6)
    assert list(once.val_losses) == [6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": "huge"}, "Unknown size 'huge'.*tiny, mini"),
        ({"precision": "fp7"}, "Unknown precision 'fp7'.*bf16"),
        ({"engine": "cuda"}, "Unknown engine 'cuda'.*emulated"),
        ({"engine": "torch"}, "not fp8. Use engine="),
        ({"recipe": "late"}, "Unknown recipe 'late'.*delayed"),
        ({"precision": "bf16", "recipe": "block"}, "bf16 takes no recipe"),
        ({"engine": "te", "recipe": helpers.Recipe("none")}, "Use engine='emulated'"),
        ({"steps": 0}, "steps is 0.*1 or more"),
        ({"steps": 2.5}, "whole number"),
        ({"eval_every": 0}, "eval_every is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"optimizer": "sgd"}, "Unknown optimizer"),
        ({"data": "some text"}, "Pass helpers.load_text"),
        ({"data": Data.from_text("too short")}, "too short.*needs 330"),
    ],
)
def test_bad_settings_name_the_remedy(changes, message):
    with pytest.raises(SettingError, match=message):
        train(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 100}, "such as 112"),
        ({"heads": 5}, "multiple of 8"),
        ({"batch": 0}, "batch is 0"),
        ({"lr": 0}, "positive"),
        ({"dropout": 1}, "below 1"),
        ({"depth": 3}, "Unknown size field 'depth'.*layers"),
    ],
)
def test_bad_sizes_name_the_remedy(changes, message):
    with pytest.raises(SettingError, match=message):
        helpers.get_size("mini", **changes)


def test_a_diverging_run_stops_with_the_remedy():
    with pytest.raises(DivergedError, match=r"at step \d+.*Lower the learning rate"):
        train(size=helpers.get_size(SIZE, lr=1e30))


def test_a_model_too_large_for_memory_gets_one_message():
    with pytest.raises(CourseError, match="Out of memory while building.*smaller size"):
        helpers.build_model(helpers.get_size(SIZE, context=2**52), "fp32")


def test_other_errors_are_not_taken_for_memory():
    with pytest.raises(RuntimeError, match="^shapes$"), explain_out_of_memory("", ""):
        raise RuntimeError("shapes")


def test_fp16_skips_an_overflowing_step_and_halves_the_loss_scale():
    model = helpers.build_model(SIZE, "fp16", "emulated")
    step = TrainStep(model, graph=False)
    step.scaler = torch.amp.GradScaler(model.device.type, init_scale=2.0**40)
    before = [weight.clone() for weight in model.parameters()]
    assert math.isfinite(step(*TASK.batch(SIZE)).item())
    assert step.scaler.get_scale() == 2.0**39
    assert all(map(torch.equal, before, model.parameters()))


@given(st.integers(1, 3000))
@settings(max_examples=30)
def test_the_learning_rate_reaches_its_peak_and_stays_positive(steps):
    rates = [learning_rate(step, steps, 2.0) for step in range(steps)]
    assert max(rates) == pytest.approx(2.0) and min(rates) > 0


@given(st.integers(1, 40), st.integers(1, 5), st.integers(0, 99), st.integers(0, 50))
def test_batches_are_windows_of_their_own_part_of_the_text(context, batch, step, extra):
    data = Data.from_text("".join(chr(33 + i % 90) for i in range(10 * (context + 1) + extra)))
    size = helpers.get_size(SIZE, context=context, batch=batch)
    parts = [(data.train, data.batch(size, step))]
    parts += [(data.val, pair) for pair in data.val_batches(size)]
    assert len(parts) > 1
    for source, (tokens, targets) in parts:
        for row, following in zip(tokens.tolist(), targets.tolist(), strict=True):
            assert following[:-1] == row[1:]
            assert bytes([*row, following[-1]]) in source.numpy().tobytes()


def test_the_reversal_task_holds_out_prompts_and_defeats_bigrams():
    task = helpers.reversal_task()
    seen = task.train.numpy().tobytes().decode()
    follows = Counter(zip(seen, seen[1:], strict=False))
    best = {a: b for (a, b), _ in reversed(follows.most_common()) if b.isalpha()}
    right = 0
    prompts, answers = helpers.held_out_prompts(task, 500)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert prompt not in seen and answer == prompt[-2::-1]
        right += sum(best[a] == b for a, b in zip(">" + answer, answer, strict=False))
    assert right / (7 * 500) < 0.08  # chance is 1 in 16


def test_greedy_generation_is_the_argmax_at_each_position(run):
    text = run.generate("abc", max_new_tokens=12)
    with run.model.evaluating():
        logits = run.model(torch.tensor([list(text.encode())], device=run.model.device))
    assert bytes(logits[0, 2:-1].argmax(-1).tolist()).decode() == text[3:]


def test_a_prompt_continues_alike_alone_and_among_others(run):
    prompts = ["a", "abcdefg>", "é日本", "ab" * 40]
    together = helpers.generate(run.model, prompts, 5)
    assert together == [run.generate(prompt, 5) for prompt in prompts]
    assert all(map(str.startswith, together, prompts))


def test_sampling_follows_its_seed_temperature_and_top_k(run):
    sample = run.generate("a", 20, temperature=1.0, seed=1)
    assert sample == run.generate("a", 20, 1.0, seed=1) != run.generate("a", 20, 1.0, seed=2)
    assert run.generate("a", 9, 1.0, top_k=1) == run.generate("a", 9, 1e-30) == run.generate("a", 9)
    assert run.generate("a", 0) == "a"


@pytest.mark.parametrize(
    "arguments", [("", 5), (None, 5), ("a", -1), ("a", 5, -1.0), ("a", 5, math.nan)]
)
def test_bad_generation_arguments_are_refused(run, arguments):
    with pytest.raises(SettingError, match="Give"):
        run.generate(*arguments)

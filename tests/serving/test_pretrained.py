import socket

import pytest
import torch

import helpers
from helpers.analysis.measure import relative_error
from helpers.errors import SettingError
from helpers.serving import pretrained

DATA = helpers.reversal_task(400)


@pytest.fixture(autouse=True)
def brief_and_offline(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("the tests have no network")

    monkeypatch.setattr(pretrained, "STAND_IN_STEPS", 2)
    monkeypatch.delenv("FP8_COURSE_PROFILE", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def test_the_courses_gpt_computes_the_same_in_gpt2s_class():
    gpt = helpers.build_model("tiny", "fp32").cpu()
    torch.manual_seed(0)
    for weight in gpt.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    tokens = DATA.batch(gpt.size)[0]
    assert relative_error(pretrained.as_gpt2(gpt)(tokens).logits, gpt(tokens)) < 1e-5


@pytest.mark.parametrize("cause", ["quick", "FP8_COURSE_OFFLINE", "download failed"])
def test_the_stand_in_is_announced_with_its_cause(cause, monkeypatch, capfd):
    def fail(data, offline):
        raise OSError("/a/private/path")

    if cause == "quick":
        monkeypatch.setenv("FP8_COURSE_PROFILE", "quick")
    elif cause == "FP8_COURSE_OFFLINE":
        monkeypatch.setattr(pretrained, "REPOSITORY", "fp8-course/not-cached")
    else:
        monkeypatch.setenv("FP8_COURSE_OFFLINE", "0")
        monkeypatch.setattr(pretrained, "gpt2", fail)
    assert not pretrained.load(DATA).is_gpt2
    out, err = capfd.readouterr()
    assert cause in out and "stands in" in out and "/" not in out and not err


def test_tokens_layers_and_activations_fit_together():
    lm = pretrained.stand_in(DATA)
    tokens = lm.tokens(3, 20)
    assert all(lm.decode(row) in DATA.text for row in tokens.tolist())
    assert lm.logits(tokens).shape == (3, 20, 256)
    shapes = {name: x.shape for name, x in lm.activations(tokens).items()}
    assert shapes == {name: (60, len(layer.weight)) for name, layer in lm.linears().items()}
    assert not any(layer._forward_pre_hooks for layer in lm.linears().values())
    for arguments, remedy in [((1, 129), "Lower length"), ((999, 128), "fewer"), ((0, 8), "1 or")]:
        with pytest.raises(SettingError, match=remedy):
            lm.tokens(*arguments)


def test_cached_gpt2_loads_quietly_and_knows_english(capfd):
    lm = pretrained.load(DATA)
    if not lm.is_gpt2:
        pytest.skip("GPT-2 is not cached: run helpers.serving.pretrained.load() once, online")
    logits = lm.logits(torch.tensor([lm.encode("The President of the United")]))
    assert lm.decode([logits[0, -1].argmax().item()]) == " States"
    assert lm.tokens(2, 16, split="train").shape == (2, 16)
    assert capfd.readouterr() == ("", "")

"""A new GPT primes its own delayed scales. Plain FP32 gives the right gradients."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from engine_checks import SIZE, assert_same_state, on_device, scale_state
from run_checks import LOOPBACK
from torch.utils.checkpoint import checkpoint

import helpers
from helpers.analysis.diagnostics import cast_losses
from helpers.analysis.measure import relative_error
from helpers.analysis.validation import twin

DROPOUT = helpers.get_size(SIZE, dropout=0.3)


def new(precision="fp8"):
    return helpers.build_model(DROPOUT, precision, "emulated" if precision == "fp8" else "torch")


def loss(model, call=None):
    tokens, targets = on_device(model)
    return 1e-4 * F.cross_entropy(
        (model if call is None else call)(tokens).flatten(0, 1), targets.flatten()
    )


def plain_loop(model):
    loss(model).backward()


def a_look_first(model):
    model(on_device(model)[0])
    plain_loop(model)


def an_empty_step_first(model):
    (0 * loss(model)).backward()
    plain_loop(model)


def two_losses(model):
    (loss(model) + loss(model)).backward()


def with_autograd_grad(model):
    weights = list(model.parameters())
    for weight, grad in zip(weights, torch.autograd.grad(loss(model), weights), strict=True):
        weight.grad = grad


def with_a_hook(model):
    model.block(0).fc1.weight.register_hook(lambda grad: 3 * grad)
    plain_loop(model)


def partly_frozen(model):
    for part in model.embedding, model.positions, model.block(0):
        part.requires_grad_(False)
    plain_loop(model)


def checkpointed(model):
    loss(model, lambda tokens: checkpoint(model, tokens, use_reentrant=False)).backward()


def compiled(model):
    torch.compiler.reset()
    loss(model, torch.compile(model, backend="eager")).backward()


def under_ddp(model):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            loss(model, parallel).backward()
    finally:
        dist.destroy_process_group()


LOOPS = [plain_loop, a_look_first, an_empty_step_first, two_losses, with_autograd_grad]
LOOPS += [with_a_hook, partly_frozen, checkpointed, compiled, under_ddp]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_first_gradients_are_right_in_any_loop(loop, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    grads, draws = [], []
    for model in new(), new("fp32"):
        torch.manual_seed(0)
        loop(model)
        grads.append([weight.grad for weight in model.parameters() if weight.requires_grad])
        draws.append(torch.rand((), device=model.device))
    assert max(map(relative_error, *grads)) < 0.2
    assert draws[0] == draws[1]


def passes(model):
    seen = []
    with model.block(0).register_forward_hook(lambda *_: seen.append(None)):
        plain_loop(model)
    return len(seen)


def test_scales_that_were_measured_or_loaded_are_not_primed_again():
    model = new()
    assert passes(model) > 1
    assert passes(twin(model, "fp8", "emulated")) == passes(model) == 1


def test_looking_at_a_new_models_casts_counts_no_priming_pass_and_leaves_it_new():
    model = new()
    before = scale_state(model)
    assert cast_losses(model, lambda: loss(model)).underflow.max() < 0.01
    assert_same_state(model, before)
    assert passes(model) > 1

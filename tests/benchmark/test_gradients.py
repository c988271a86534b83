"""The benchmark's check of the first gradients, on emulated models with faults planted in them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import helpers
from helpers.analysis.measure import relative_error
from helpers.benchmark import llama, worker
from helpers.benchmark.cases import CASES, LLAMA_CASES, Case, LlamaSize
from helpers.benchmark.gradients import MOST_ERROR, largest_error, sampling

SIZE = helpers.Size(width=64, layers=3, heads=2, context=128, batch=16)


def random_batch(size, vocabulary):
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(vocabulary, (size.batch, size.context + 1), generator=generator)
    text = text.to(helpers.detect().device)
    return text[:, :-1], text[:, 1:]


@pytest.fixture(scope="module")
def exact():
    return worker.exact_gradients(SIZE, random_batch(SIZE, 256))


def first_gradients(model, prime=True):
    batch = random_batch(SIZE, 256)
    if prime:
        model.prime_scales(*batch)
    with sampling(model) as samples:
        model.loss(*batch).backward()
    return samples


def test_the_reference_is_the_gradient_of_the_whole_batch(exact):
    model = worker.make_model(SIZE, CASES["fp32"])
    assert largest_error(first_gradients(model), exact) < 1e-4
    assert exact.keys() == dict(model.named_parameters()).keys()


def test_fp8_passes_with_the_error_that_its_whole_gradients_have(exact):
    plain, model = (worker.make_model(SIZE, c) for c in (CASES["fp32"], Case("fp8", "emulated")))
    first_gradients(plain)
    error = largest_error(first_gradients(model), exact)
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    assert error == pytest.approx(max(relative_error(a.grad, b.grad) for a, b in pairs), rel=0.15)
    assert 0.02 < error < MOST_ERROR / 2


def not_causal(model):
    attention = torch.nn.functional.scaled_dot_product_attention
    model.block(1).attend = lambda q, k, v: attention(q, k, v)


FAULTS = {
    "a gradient is never made": lambda m: m.block(0).norm1.bias.requires_grad_(False),
    "a gradient is transposed": lambda m: m.block(1).proj.weight.register_hook(torch.t),
    "a scale is off by two": lambda m: m.block(2).fc1.weight.register_hook(lambda g: 2 * g),
    "a gradient is NaN": lambda m: m.block(2).fc2.weight.register_hook(lambda g: g * torch.nan),
    "attention is not causal": not_causal,
}


@pytest.mark.parametrize("fault", [*FAULTS, "the scales are not primed"])
def test_a_fault_in_one_place_fails(exact, fault):
    model = worker.make_model(SIZE, Case("fp8", "emulated"))
    FAULTS.get(fault, lambda model: None)(model)
    assert not largest_error(first_gradients(model, prime=fault in FAULTS), exact) < MOST_ERROR


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 9))
def test_a_stacked_weight_gives_the_samples_of_its_parts(heights, width):
    parts = nn.ParameterList(torch.randn(height, width) for height in heights)
    whole = nn.ParameterList([torch.cat(list(parts)).detach()])
    whole[0].stacks = {str(index): height for index, height in enumerate(heights)}
    with sampling(parts) as expected, sampling(whole) as found:
        sum(weight.square().sum() for weight in [*parts, *whole]).backward()
    assert found == expected and len(found) == len(heights)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("settings", [{"tied": True}, {"weights": "bf16", "lora_rank": 4}])
def test_the_fp32_llama_starts_from_the_weights_of_the_cases(settings, monkeypatch):
    device, make = helpers.detect().device, llama.random_llama
    monkeypatch.setattr(llama, "random_llama", lambda size: make(size, device))
    monkeypatch.setattr(llama, "chunk_loss", lambda *_: None)  # it is for a GPU
    size = LlamaSize("test", 64, 128, 2, 2, 1, batch=2, context=16, vocabulary=64, **settings)
    ids = random_batch(size, size.vocabulary)[0]
    step = llama.LlamaStep(size, Case("bf16"))
    with sampling(step.model) as found, torch.autocast(device, torch.bfloat16):
        step(ids, ids)
    assert 0 < largest_error(found, worker.exact_gradients(size, (ids, ids))) < 0.05


def test_only_the_broken_cases_go_without_scales():
    for cases in CASES, LLAMA_CASES:
        assert [name for name, case in cases.items() if not case.scaled] == ["fp8-broken"]


def test_the_fused_layer_is_broken_only_for_a_while():
    pytest.importorskip("triton", reason="needs Triton, which PyTorch installs only on Linux")
    from helpers.llama import gpu_ops

    measure = gpu_ops.measure
    with pytest.raises(KeyError), llama.unscaled_gradients():
        assert gpu_ops.measure(torch.full((2, 2), 1e-9), torch.float8_e5m2) == 1
        raise KeyError
    assert gpu_ops.measure is measure

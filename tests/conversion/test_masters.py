"""FP32 masters for any 16-bit model, and a conversion that takes its engine from the machine."""

import copy
import pickle
import warnings

import pytest
import torch
from llama_checks import fused, small, tokens, with_lora
from torch import nn

import helpers
from helpers.analysis.measure import relative_error
from helpers.conversion import masters
from helpers.conversion.mixins import Fp8Module
from helpers.engines.trials import Trial
from helpers.errors import OutOfMemoryError, SettingError
from helpers.hardware.machine import Machine

H100 = Machine("cuda", "H100", (9, 0), fused=Trial(True))


def dtypes(model):
    return {weight.dtype for weight in model.parameters()}


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    layers = nn.Linear(30, 32), nn.BatchNorm1d(32), nn.Linear(32, 32), nn.LayerNorm(32)
    return nn.Sequential(*layers, nn.Linear(32, 4)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_any_model_keeps_its_objects_its_gradients_and_its_dtypes_in_and_out(dtype):
    model, x = network(dtype), torch.randn(8, 30).to(dtype)
    expected, weights = model(x), list(model.parameters())
    expected.sum().backward()
    grads, optimizer = [weight.grad.float() for weight in weights], torch.optim.SGD(weights, 1e-5)
    helpers.convert(model)
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    torch.testing.assert_close([weight.grad for weight in weights], grads, rtol=0, atol=0)
    for each in model, pickle.loads(pickle.dumps(model)), helpers.convert(model)[0]:
        assert each(x).dtype == dtype and relative_error(each(x), expected) < 0.1
    optimizer.step()
    assert model[3].weight.ne(1).any() and model[3].weight.bfloat16().eq(1).all()
    assert not torch.is_autocast_enabled("cpu")
    assert model.float()(x.float()).dtype == torch.float32


def test_what_gets_no_masters():
    assert dtypes(fused(small().bfloat16(), masters=False)) == {torch.bfloat16}
    assert dtypes(helpers.convert(network(), "fp32")[0]) == {torch.bfloat16}
    assert dtypes(helpers.convert(network(), "auto")[0]) == {torch.float32}
    model, report = helpers.convert(with_lora(small().bfloat16()), fuse=True)
    assert report.master_bytes == 0 and "masters" not in str(report)
    assert {w.dtype for w in model.parameters() if not w.requires_grad} == {torch.bfloat16}


def test_ties_hold_and_an_undo_leaves_a_plain_fp32_model_that_saves_all_it_learned(tmp_path):
    plain = small("qwen2").bfloat16()
    model = fused(plain)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.lm_head.weight.data += 1e-6
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(plain).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )
    helpers.convert(model, "fp32")
    assert [type(m) for m in model.modules()] == [type(m) for m in plain.modules()]
    assert model(tokens()).logits.dtype == torch.float32


@pytest.mark.parametrize("found", ["beforehand", "half way"])
def test_masters_that_do_not_fit_are_refused_and_nothing_changes(found, monkeypatch):
    model = fused(small().bfloat16(), masters=False)
    before, kinds = copy.deepcopy(model.state_dict()), [type(m) for m in model.modules()]
    if found == "beforehand":
        monkeypatch.setattr(masters, "memory_gib", lambda _: 3 * model.num_parameters() / 2**30)
    else:
        set_dtype, last = masters.set_dtype, model.model.norm.weight

        def fill_up(tensor, dtype):
            if tensor is last and dtype == torch.float32:
                raise torch.OutOfMemoryError("CUDA out of memory")
            set_dtype(tensor, dtype)

        monkeypatch.setattr(masters, "set_dtype", fill_up)
    with pytest.raises(OutOfMemoryError, match="LoRA.*masters=False.*lean_optimizer"):
        helpers.convert(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [type(m) for m in model.modules()] == kinds


@pytest.mark.parametrize("bytes_a_weight", [15, 17])
def test_a_model_on_the_cpu_is_held_against_the_gpu_that_will_train_it(bytes_a_weight, monkeypatch):
    model = small().bfloat16()
    gib = {"cpu": 64, "cuda": bytes_a_weight * model.num_parameters() / 2**30}
    monkeypatch.setattr(masters, "default_device", lambda: "cuda")
    monkeypatch.setattr(masters, "memory_gib", lambda device: gib[device.type])
    with warnings.catch_warnings(record=True, action="always") as seen:
        helpers.convert(model)
    assert any("more than this GPU has" in str(w.message) for w in seen) == (bytes_a_weight < 16)


def test_masters_under_ddp_are_refused():
    wrapper = object.__new__(nn.parallel.DistributedDataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module = network()
    with pytest.raises(SettingError, match="before DDP"):
        helpers.convert(wrapper)
    assert dtypes(wrapper) == {torch.bfloat16}


def test_the_forecast_counts_the_masters():
    config = small().config
    fp32, loaded = (helpers.forecast(config, weights=weights) for weights in ("fp32", "bf16"))
    without = helpers.forecast(config, weights="bf16", masters=False)
    assert loaded.gib["fp8-fused"] == fp32.gib["fp8-fused"] > without.gib["fp8-fused"]
    assert loaded.gib["fp8-fused-lean"] == without.gib["fp8-fused-lean"]
    lora = [helpers.forecast(config, weights="bf16", lora_rank=4, masters=m) for m in (True, False)]
    assert lora[0].equals(lora[1])


def engines(model):
    return {module.engine for module in model.modules() if isinstance(module, Fp8Module)}


@pytest.mark.parametrize("fuse", [False, True])
def test_layers_take_the_engine_of_the_machine_that_they_are_on(fuse, monkeypatch):
    laptop = Machine("cpu", "a laptop")
    monkeypatch.setattr("helpers.hardware.choice.detect", lambda: laptop)
    auto, named = (helpers.convert(small(), "fp8", e, fuse=fuse)[0] for e in ("auto", "emulated"))
    assert engines(auto) == {"emulated"}
    monkeypatch.setattr("helpers.hardware.choice.detect", lambda: H100)
    auto, named = pickle.loads(pickle.dumps([auto, named]))
    assert engines(auto) == {"fused"} and engines(named) == {"emulated"}
    for precision in "fp8", "auto":
        model, report = helpers.convert(small(), precision, fuse=fuse)
        assert engines(model) == {"fused"} and report.engine == "emulated"
    with pytest.warns(UserWarning, match="not yet reached it"):
        assert torch.equal(model(tokens()).logits, named(tokens()).logits)
    monkeypatch.setattr("helpers.hardware.choice.detect", lambda: laptop)
    assert engines(pickle.loads(pickle.dumps(model))) == {"emulated"}

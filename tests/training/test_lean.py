import copy
import gc
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from lean_checks import ADAMW, LeanChecks, flat, push, snapshot
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.testing._internal.distributed.fake_pg import FakeStore

from helpers.errors import DivergedError, SettingError
from helpers.training.lean import lean_optimizer


class TestOnCpu(LeanChecks):
    def test_clipping_is_refused_only_for_its_own_weights_and_a_finite_limit(self):
        layer, other = self.layer(), self.layer()
        optimizer = lean_optimizer(layer)
        (layer.weight + other.weight).sum().backward()
        clip_grad_norm_(layer.parameters(), float("inf"))
        assert clip_grad_norm_(other.parameters(), 1.0) == 64
        assert other.weight.grad.norm().item() == pytest.approx(1.0)
        with pytest.raises(SettingError, match="Leave out clip_grad_norm_"):
            clip_grad_norm_(layer.parameters(), 1.0)
        push(layer, optimizer, 1.0)  # the mended loop runs

    def test_without_its_hooks_it_accumulates_and_clips(self):
        layer = self.layer()
        optimizer = lean_optimizer(layer, 0.25)
        optimizer.remove_hooks()
        for _ in range(2):
            layer.weight.sum().backward()
        assert (layer.weight == 1).all()
        assert clip_grad_norm_(layer.parameters(), 1.0) == 128
        optimizer.step()
        assert flat(layer).tolist() == pytest.approx([0.75] * 64**2, rel=1e-4)

    def test_without_its_hooks_it_takes_a_grad_scaler(self):
        layer, scaler = self.layer(), torch.amp.GradScaler("cpu")
        optimizer = lean_optimizer(layer, 0.25, eps=1.0)  # so that the scale shows in the step
        optimizer.remove_hooks()
        scaler.scale(layer.weight.sum()).backward()
        scaler.step(optimizer)
        assert torch.allclose(layer.weight, torch.tensor(0.875))

    def test_a_tensor_hook_clips(self):
        ends = []
        for gradient in 1.0, 1e6:
            layer = self.layer()
            optimizer = lean_optimizer(layer, 0.25)
            layer.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
            push(layer, optimizer, gradient)
            ends.append(snapshot(optimizer, layer.weight))
        assert ends[0] == ends[1]

    def test_a_replaced_gradient_is_refused(self):
        layer = self.layer()
        optimizer = lean_optimizer(layer, 0.25)
        layer.weight.sum().backward()
        layer.weight.grad = torch.ones(64, 64)
        with pytest.raises(SettingError, match="register_hook"):
            optimizer.step()
        assert torch.allclose(layer.weight, torch.tensor(0.75))

    @pytest.mark.parametrize("bad", [math.nan, math.inf])
    def test_logging_a_bad_norm_leaves_the_error_to_step(self, bad):
        layer = self.layer()
        optimizer = lean_optimizer(layer)
        (layer.weight * bad).sum().backward()
        assert not clip_grad_norm_(layer.parameters(), math.inf).isfinite()
        with pytest.raises(DivergedError):
            optimizer.step()

    def test_a_spent_gradient_describes_itself(self):
        layer, file = self.layer(torch.bfloat16), io.BytesIO()
        optimizer = lean_optimizer(layer)
        layer.weight.sum().backward()
        spent = layer.weight.grad
        assert (spent.shape, spent.dtype) == ((64, 64), torch.bfloat16)
        assert "norm=64" in str(spent)
        assert spent.data.norm(2) == spent.detach().float().norm() == torch.linalg.norm(spent) == 64
        torch.save(spent.norm(), file)
        optimizer.step()
        file.seek(0)
        assert torch.load(file, weights_only=True) == 64

    def test_the_model_is_usable_between_backward_and_step(self):
        layer, x = self.layer(torch.bfloat16), torch.ones(64)
        optimizer = lean_optimizer(layer, 0.25)
        layer.weight.sum().backward()
        wanted = layer.float()(x)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled:
            assert torch.equal(twin(x), wanted)
        assert torch.autograd.grad(wanted.sum(), layer.weight)[0].norm() == 64
        optimizer.step()

    def test_a_copy_is_an_ordinary_optimizer(self):
        layer = self.layer()
        optimizer = lean_optimizer(layer, 0.25)
        push(layer, optimizer, 1.0)
        both, file = (layer, optimizer), io.BytesIO()
        torch.save(both, file)
        file.seek(0)
        for pair in copy.deepcopy(both), torch.load(file, weights_only=False), both:
            push(*pair, 1.0)
            assert torch.allclose(pair[0].weight, torch.tensor(0.5))

    def test_saved_moments_load_unless_they_are_not_finite(self):
        layer = self.layer()
        optimizer = lean_optimizer(layer, 0.25)
        codes, scale = torch.ones(16, 256).to(torch.float8_e4m3fn), torch.ones(16)
        state = {"step": 500, "mean": codes, "mean_scale": scale, "rms": codes, "rms_scale": scale}
        saved = {
            **optimizer.state_dict(),
            "state": {0: {k: copy.deepcopy(v) for k, v in state.items()}},
        }
        optimizer.load_state_dict(saved)
        with pytest.raises(SettingError, match="earlier checkpoint"):
            optimizer.load_state_dict({**saved, "state": {0: {**state, "rms_scale": scale / 0}}})
        push(layer, optimizer, 1.0)
        assert optimizer.state[layer.weight]["step"] == 501
        assert torch.allclose(layer.weight, torch.tensor(0.75))

    def test_a_later_rate_or_cast_is_checked_too(self):
        layer = self.layer()
        optimizer = lean_optimizer(layer)
        optimizer.param_groups[0]["lr"] = math.nan
        with pytest.raises(SettingError, match="finite lr"):
            push(layer, optimizer, 1.0)
        optimizer.param_groups[0]["lr"] = 0.25
        with pytest.raises(SettingError, match="bfloat16"):
            push(layer.half(), optimizer, 1.0)
        push(layer.float(), optimizer, -1.0)
        assert torch.allclose(layer.weight, torch.tensor(1.25))

    def test_a_second_optimizer_takes_over(self):
        layer = self.layer()
        first = lean_optimizer(layer, 0.0)
        layer.weight.sum().backward()
        first.param_groups[0]["lr"] = 0.5
        push(layer, lean_optimizer(layer, 0.25), 1.0)
        first.step()
        assert torch.allclose(layer.weight, torch.tensor(0.75))

    def test_a_discarded_optimizer_steps_nothing(self):
        layer = self.layer()
        optimizer = lean_optimizer(layer, 0.25)
        layer.weight.sum().backward()
        del optimizer
        gc.collect()
        layer.weight.sum().backward()
        assert torch.allclose(layer.weight, torch.tensor(0.75))
        assert layer.weight.grad is not None

    def test_frozen_weights_are_ignored(self):
        model = self.llama()
        frozen = model.model.layers[0].requires_grad_(False)
        before, optimizer = flat(frozen), lean_optimizer(model, 1e-2, weight_decay=0.1)
        self.train(model, optimizer, range(2))
        assert torch.equal(flat(frozen), before)
        assert set(optimizer.state) == {w for w in model.parameters() if w.requires_grad}

    def test_odd_sizes_and_layouts(self):
        ends = []
        for make in (lean_optimizer, lambda m, lr: torch.optim.AdamW(m.parameters(), lr, **ADAMW)):
            torch.manual_seed(0)
            model = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
            optimizer = make(model, 1e-2)
            for _ in range(3):
                model(torch.randn(2, 3, 8, 8)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            ends.append(flat(model))
        torch.testing.assert_close(*ends, rtol=0, atol=1e-4)

    def test_several_ranks_are_refused_whichever_comes_first(self):
        layer = self.layer()
        optimizer = lean_optimizer(layer)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        try:
            with pytest.raises(SettingError, match="one process"):
                lean_optimizer(self.layer())
            with pytest.raises(SettingError, match="one process"):
                push(layer, optimizer, 1.0)
        finally:
            dist.destroy_process_group()
        assert (layer.weight == 1).all()

    def test_unusable_weights_are_refused(self):
        with pytest.raises(SettingError, match="bfloat16"):
            lean_optimizer(self.layer(torch.float16))
        with pytest.raises(SettingError, match="frozen"):
            lean_optimizer(self.layer().requires_grad_(False))
        with pytest.raises(SettingError, match="generator"):
            lean_optimizer(self.layer().parameters())

    @pytest.mark.parametrize(
        "setting",
        [
            {"lr": -1.0},
            {"lr": math.inf},
            {"betas": (0.9, 1 - 1e-9)},
            {"eps": 1e-50},
            {"weight_decay": -0.1},
        ],
    )
    def test_unusable_settings_are_refused(self, setting):
        with pytest.raises(SettingError, match=next(iter(setting))):
            lean_optimizer(self.layer(), **setting)

"""What the lean optimizer must do on any device. Subclasses name the device."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from helpers.errors import DivergedError, SettingError
from helpers.hub import enable_checkpointing
from helpers.training.lean import lean_optimizer

WIDTH = 64  # every matrix is this square, because a GPU compiles a kernel for each size
ADAMW = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}


def flat(model):
    return torch.cat([weight.detach().float().flatten() for weight in model.parameters()])


def push(layer, optimizer, gradient):
    """One step in which the layer's weight has exactly this gradient."""
    (layer.weight * gradient).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def snapshot(optimizer, weight):
    """A weight and its state, bit for bit."""
    state = {**optimizer.state[weight], "weight": weight.detach()}
    return {k: v if k == "step" else v.view(torch.uint8).tolist() for k, v in state.items()}


def second_optimizer(weight):
    torch.optim.AdamW([weight], weight_decay=0.0).step()


LATE_USES = {
    "clamp_": lambda w: w.grad.clamp_(-1, 1),
    "data": lambda w: w.grad.data.mul_(0.5),
    "assign": lambda w: setattr(w, "grad", w.grad.clamp(-1, 1)),
    "index": lambda w: w.grad.__setitem__(0, 0.0),
    "add_": lambda w: w.grad.add_(w.detach()),
    "by its norm": lambda w: w.grad.mul_((1 / w.grad.norm()).clamp(max=1)),
    "value": lambda w: clip_grad_value_(w, 1.0),
    "value, foreach": lambda w: clip_grad_value_(w, 1.0, foreach=True),
    "norm": lambda w: clip_grad_norm_(w, 1.0),
    "slack norm": lambda w: clip_grad_norm_(w, 1e9),
    "slack norm, foreach": lambda w: clip_grad_norm_(w, 1e9, foreach=True),
    "1-norm": lambda w: w.grad.norm(1),
    "row norms": lambda w: w.grad.norm(dim=1),
    "numpy": lambda w: w.grad.cpu().numpy(),
    "save": lambda w: torch.save(w.grad, io.BytesIO()),
    "second optimizer": second_optimizer,
}


class LeanChecks:
    device = "cpu"

    def layer(self, dtype=torch.float32, value=1.0):
        torch.manual_seed(0)
        layer = nn.Linear(WIDTH, WIDTH, bias=False, device=self.device, dtype=dtype)
        nn.init.constant_(layer.weight, value)
        return layer

    def llama(self, dtype=torch.bfloat16, **settings):
        torch.manual_seed(0)
        sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), WIDTH)
        config = LlamaConfig(
            **sizes, num_hidden_layers=2, num_attention_heads=2, use_cache=False, **settings
        )
        config._attn_implementation = "eager"  # its backward pass is repeatable on a GPU too
        return LlamaForCausalLM(config).to(self.device, dtype)

    def loss(self, model, seed=0):
        tokens = torch.randint(WIDTH, (4, 16), generator=torch.Generator().manual_seed(seed))
        return model(tokens.to(self.device), labels=tokens.to(self.device)).loss

    def train(self, model, optimizer, steps):
        for step in steps:
            self.loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return flat(model)

    def trainer(self, model, folder, **settings):
        rows = [(torch.arange(16) + start) % WIDTH for start in range(32)]
        arguments = TrainingArguments(
            folder,
            use_cpu=self.device == "cpu",
            per_device_train_batch_size=4,
            max_steps=8,
            save_steps=4,
            logging_steps=1,
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        optimizers = lean_optimizer(model, 3e-3), None
        return Trainer(model, arguments, train_dataset=data, optimizers=optimizers)

    @pytest.mark.parametrize("tied", [False, True])
    def test_it_tracks_adamw_under_a_schedule(self, tied):
        ours, theirs = (self.llama(torch.float32, tie_word_embeddings=tied) for _ in range(2))
        start = flat(ours)
        groups = [
            {"params": [w for w in theirs.parameters() if w.dim() == 2], "weight_decay": 1.0},
            {"params": [w for w in theirs.parameters() if w.dim() == 1]},
        ]
        for model, optimizer in [
            (ours, lean_optimizer(ours, 1e-3, weight_decay=1.0)),
            (theirs, torch.optim.AdamW(groups, 1e-3, **ADAMW)),
        ]:
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            for step in range(15):
                self.train(model, optimizer, [step])
                schedule.step()
        assert (flat(ours) - flat(theirs)).norm() < 0.1 * (flat(theirs) - start).norm()

    def test_weight_decay_is_decoupled(self):
        layer = self.layer()
        push(layer, lean_optimizer(layer, 0.1, weight_decay=0.5), 0.0)
        assert torch.allclose(layer.weight, torch.full_like(layer.weight, 0.95))

    @pytest.mark.parametrize("outlier", [3e3, 5e4, 1e6])
    def test_an_outlier_does_not_inflate_its_neighbours_steps(self, outlier):
        layer = self.layer(value=0.0)
        optimizer = lean_optimizer(layer, 1.0)
        for _ in range(60):
            gradient = 1e-5 * torch.randn_like(layer.weight)
            gradient[:, 0] *= outlier
            before = flat(layer)
            push(layer, optimizer, gradient)
            assert (flat(layer) - before).abs().max() < 2  # AdamW's steps stay near the rate

    def test_bf16_weights_keep_updates_far_below_their_spacing(self):
        ours, theirs = self.layer(torch.bfloat16), self.layer(torch.bfloat16)
        lean = lean_optimizer(ours, 5e-5)  # the spacing below 1 is 80 times this
        plain = torch.optim.AdamW(theirs.parameters(), 5e-5, **ADAMW)
        for _ in range(200):
            push(ours, lean, 1.0)
            push(theirs, plain, 1.0)
        assert (flat(theirs) == 1).all()
        assert 1 - flat(ours).mean().item() == pytest.approx(200 * 5e-5, rel=0.05)
        assert flat(ours).std() < 0.01  # far more if each step draws the same numbers

    def test_the_state_takes_two_bytes_a_weight(self):
        layer = self.layer(torch.bfloat16)
        optimizer = lean_optimizer(layer)
        push(layer, optimizer, 1.0)
        for _ in range(2):
            tensors = filter(torch.is_tensor, optimizer.state[layer.weight].values())
            assert 2 < sum(t.untyped_storage().nbytes() for t in tensors) / WIDTH**2 < 2.04
            optimizer.load_state_dict(optimizer.state_dict())

    def test_only_one_gradient_is_alive_at_a_time(self):
        model, alive = self.llama(), []
        weights = list(model.parameters())
        for weight in weights:  # these run before the optimizer's hooks
            weight.register_post_accumulate_grad_hook(
                lambda _: alive.append(sum(type(w.grad) is torch.Tensor for w in weights))
            )
        optimizer = lean_optimizer(model, 1e-2)
        self.loss(model).backward()
        assert alive == [1] * len(weights)
        assert not any(type(weight.grad) is torch.Tensor for weight in weights)
        moved = flat(model)
        optimizer.step()
        assert all(weight.grad is None for weight in weights)
        assert torch.equal(flat(model), moved)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_activation_checkpointing_changes_nothing(self, reentrant):
        plain, lean = (self.llama(torch.float32, tie_word_embeddings=True) for _ in range(2))
        enable_checkpointing(lean, reentrant=reentrant)
        ends = [self.train(model, lean_optimizer(model, 1e-3), range(3)) for model in (plain, lean)]
        torch.testing.assert_close(*ends, rtol=0, atol=1e-4)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_resumed_run_goes_on_as_it_would_have(self, dtype):
        model, file = self.llama(dtype), io.BytesIO()
        optimizer = lean_optimizer(model, 1e-3)
        self.train(model, optimizer, range(3))
        twin = copy.deepcopy(model)
        torch.save(optimizer.state_dict(), file)
        end = self.train(model, optimizer, range(3, 6))
        file.seek(0)
        torch.manual_seed(123)
        resumed = lean_optimizer(twin, 0.5)
        resumed.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        assert torch.equal(self.train(twin, resumed, range(3, 6)), end)

    def test_rounding_leaves_the_random_stream_alone(self):
        layer = self.layer(torch.bfloat16)
        optimizer = lean_optimizer(layer)
        torch.manual_seed(1)
        expected = torch.rand(4, device=self.device)
        torch.manual_seed(1)
        push(layer, optimizer, 1.0)
        assert torch.equal(torch.rand(4, device=self.device), expected)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("bad", [math.nan, math.inf, 1e20])
    @pytest.mark.parametrize("earlier", [0, 2])
    def test_a_bad_gradient_leaves_no_trace(self, dtype, bad, earlier):
        ends = []
        for spoil in False, True:
            layer = self.layer(dtype)
            optimizer = lean_optimizer(layer, 0.1, weight_decay=0.1)
            gradients = torch.randn(earlier + 2, WIDTH, WIDTH, device=self.device)
            gradients[-1, 3, 5] = bad
            for gradient in gradients[:earlier]:
                push(layer, optimizer, gradient)
            if spoil:
                with pytest.raises(DivergedError, match="next batch"):
                    push(layer, optimizer, gradients[-1])
            push(layer, optimizer, gradients[-2])
            ends.append(snapshot(optimizer, layer.weight))
        assert ends[0] == ends[1]

    @pytest.mark.parametrize("hooks", [True, False])
    def test_no_weight_moves_after_a_bad_gradient(self, hooks):
        model, order = self.llama(), []
        optimizer = lean_optimizer(model, 1e-2)
        self.train(model, optimizer, range(2))
        before = {weight: snapshot(optimizer, weight) for weight in model.parameters()}
        for weight in before:
            weight.register_post_accumulate_grad_hook(order.append)
        if not hooks:
            optimizer.remove_hooks()
        spoiled = model.model.layers[1].self_attn.o_proj.weight
        with spoiled.register_hook(lambda gradient: gradient * math.nan):
            self.loss(model).backward()
        early = order[: [weight is spoiled for weight in order].index(True)] if hooks else []
        with pytest.raises(DivergedError, match=f"{len(order) - len(early)} of {len(order)}"):
            optimizer.step()
        assert {w for w in before if snapshot(optimizer, w) != before[w]} == set(early)
        assert self.train(model, optimizer, range(2)).isfinite().all()

    @pytest.mark.parametrize("set_to_none", [None, True, False])
    def test_a_second_backward_is_refused_before_it_moves_a_weight(self, set_to_none):
        model = self.llama()
        optimizer = lean_optimizer(model, 1e-2)
        self.loss(model).backward()
        moved = flat(model)
        if set_to_none is not None:
            model.zero_grad(set_to_none)
        with pytest.raises(SettingError, match="after every backward"):
            self.loss(model).backward()
        assert torch.equal(flat(model), moved)
        assert not torch.equal(self.train(model, optimizer, range(2)), moved)

    @pytest.mark.parametrize("use", LATE_USES)
    def test_a_late_use_of_a_gradient_is_refused(self, use):
        layer = self.layer()
        optimizer = lean_optimizer(layer, 0.25)
        layer.weight.sum().backward()
        with pytest.raises(SettingError, match="register_hook.*remove_hooks"):
            LATE_USES[use](layer.weight)
        push(layer, optimizer, 1.0)
        assert flat(layer).tolist() == pytest.approx([0.5] * WIDTH**2, rel=1e-4)

    @pytest.mark.parametrize("foreach", [None, True])
    def test_the_norm_is_the_true_one(self, foreach):
        model, plain = self.llama(torch.float32), self.llama(torch.float32)
        optimizer = lean_optimizer(model)
        for each in model, plain:
            self.loss(each).backward()
        norm = clip_grad_norm_(model.parameters(), math.inf, foreach=foreach)
        optimizer.step()
        wanted = get_total_norm([weight.grad for weight in plain.parameters()])
        assert float(f"{norm:.6f}") == pytest.approx(wanted.item(), rel=1e-4)

    @pytest.mark.parametrize("by_hand", [False, True])
    def test_a_scaled_gradient_is_refused_and_forgotten(self, by_hand):
        layer, scaler = self.layer(), torch.amp.GradScaler(self.device)
        optimizer = lean_optimizer(layer, 0.25)
        scaler.scale(layer.weight.sum()).backward()
        with pytest.raises(SettingError, match="BF16"):
            layer.weight.grad.div_(scaler.get_scale()) if by_hand else scaler.step(optimizer)
        push(layer, optimizer, -1.0)  # scaled moments would carry the weight further down
        assert flat(layer).tolist() == pytest.approx([1.0] * WIDTH**2, rel=1e-4)

    def test_bf16_weights_may_become_fp32(self):
        layer = self.layer(torch.bfloat16)
        optimizer = lean_optimizer(layer, 0.25)
        push(layer, optimizer, 1.0)
        layer.weight.data = layer.weight.data.float()
        before, optimizer.param_groups[0]["lr"] = flat(layer).clone(), 1e-4
        push(layer, optimizer, 1.0)
        assert (before - flat(layer)).tolist() == pytest.approx([1e-4] * WIDTH**2, rel=0.01)

    def test_trainer_learns_and_resumes(self, tmp_path):
        whole, resumed = self.llama(), self.llama()
        trainer = self.trainer(whole, tmp_path / "whole", max_grad_norm=0)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert losses[-1] < losses[0] - 0.3
        assert trainer.state.log_history[0]["grad_norm"] > 0.1
        trainer = self.trainer(resumed, tmp_path / "resumed", max_grad_norm=0)
        trainer.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-4"))
        assert torch.equal(flat(resumed), flat(whole))

    @pytest.mark.parametrize(
        ("settings", "remedy"),
        [
            ({}, "max_grad_norm=0"),
            ({"max_grad_norm": 1e9}, "max_grad_norm=0"),
            ({"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "accumulation_steps=1"),
        ],
    )
    def test_trainer_is_told_which_setting_to_change(self, tmp_path, settings, remedy):
        with pytest.raises(SettingError, match=remedy):
            self.trainer(self.llama(), tmp_path, **settings).train()

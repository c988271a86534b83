"""What a converted model must do on every engine. A subclass supplies `device` and `engine`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import helpers
from helpers.analysis.measure import relative_error
from helpers.errors import SettingError
from helpers.hub import quiet_transformers


def language_model(kind):
    pytest.importorskip("transformers")
    torch.manual_seed(0)
    shared = {"vocab_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
    shared |= {"bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 32}
    with quiet_transformers() as transformers:
        if kind == "gpt2":
            return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shared)).eval()
        config = transformers.LlamaConfig(intermediate_size=176, **shared)
        return transformers.LlamaForCausalLM(config).eval()


def next_token_loss(model, tokens):
    logits = model(tokens, use_cache=False).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


def through_fp8(x, dtype):
    """The oracle's cast: PyTorch's own conversion, with none of the course's rounding."""
    x, top = x.detach().cpu().float(), torch.finfo(dtype).max
    scale = torch.tensor(top) / x.abs().max()
    return (x * scale).clamp(-top, top).to(dtype).double() / scale


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(inplace=True), nn.Linear(64, 32))


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


class BadValueChecks:
    """A subclass supplies `device`, and the parameters `engine` and `recipe`."""

    def layers(self, engine, recipe):
        torch.manual_seed(0)
        plain = nn.Linear(128, 128).to(self.device)
        layer, report = helpers.convert(
            copy.deepcopy(plain), recipe.precision, engine, recipe=recipe
        )
        assert report.engine == engine and report.converted, report
        return plain, layer

    @pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
    @pytest.mark.parametrize("place", ["input", "weight", "gradient"])
    def test_a_bad_value_stays_visible_and_clips_no_other(self, engine, recipe, place, bad):
        plain, layer = self.layers(engine, recipe)
        size = 1 if recipe.scaling == "none" else 2000  # which a scale of 1 would clip
        x, grad = size * torch.randn(2, 40, 128, device=self.device)

        def results(module, mixed=False):
            module.zero_grad()
            leaf = x.clone().requires_grad_()
            with torch.autocast(self.device, torch.bfloat16, enabled=mixed):
                out = module(leaf)
            out.backward(grad.to(out.dtype))
            return {"out": out.float(), "dx": leaf.grad, "dw": module.weight.grad}

        assert all(result.isfinite().all() for result in results(layer).values())
        weights = [plain.weight.data, layer.weight.data]
        for tensor in {"input": [x], "weight": weights, "gradient": [grad]}[place]:
            tensor[3, 5] = bad
        exact = results(plain)
        for mixed in False, True:
            for name, result in results(layer, mixed).items():
                good = result.isfinite().all(1)
                assert not (good & ~exact[name].isfinite().all(1)).any(), (name, mixed)
                if good.any():
                    assert relative_error(result[good], exact[name][good]) < 0.3, (name, mixed)
        with torch.no_grad():
            assert layer(x).isfinite().all() == (place == "gradient")

    def test_a_grad_scaler_skips_an_overflow_and_then_trains(self, engine, recipe):
        plain, layer = self.layers(engine, recipe)
        x, grad = torch.randn(2, 128, 128, device=self.device)
        plain(x).backward(grad)
        optimizer = torch.optim.SGD(layer.parameters(), 1.0)
        scaler, scales = torch.amp.GradScaler(self.device, 2.0**16, backoff_factor=2.0**-10), []
        layer.bias.requires_grad_(False)  # its gradient would give the overflow away
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(self.device, torch.float16):
                out = layer(x)
            scaler.scale((out.float() * grad).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [64, 64]
        assert relative_error(plain.weight - layer.weight, plain.weight.grad) < 0.3

    def test_a_second_derivative_is_refused(self, engine, recipe):
        plain, layer = self.layers(engine, recipe)
        x = torch.randn(16, 128, device=self.device, requires_grad=True)
        with pytest.raises(SettingError, match="Drop create_graph"):
            torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        first = [torch.autograd.grad(each(x).sum(), x)[0] for each in (layer, plain)]
        assert relative_error(*first) < 0.3


class ConversionChecks:
    def convert(self, model, **options):
        model, report = helpers.convert(model.to(self.device), engine=self.engine, **options)
        assert report.engine == self.engine, report
        return model, report

    @pytest.mark.parametrize("shape", [(4, 16), (1, 9), ()], ids=str)
    @pytest.mark.parametrize("mode", ["fp32", "autocast", "bf16"])
    def test_all_three_matmuls_match_an_oracle_on_the_first_step(self, shape, mode):
        torch.manual_seed(0)
        stored = torch.bfloat16 if mode == "bf16" else torch.float32
        layer, _ = self.convert(nn.Linear(80, 48).to(stored))
        x = torch.randn(*shape, 80).to(self.device, stored).requires_grad_()
        with torch.autocast(self.device, torch.bfloat16, enabled=mode == "autocast"):
            out = layer(x)
        assert out.shape == (*shape, 48)
        assert out.dtype == (torch.float32 if mode == "fp32" else torch.bfloat16)
        grad = 1e-7 * torch.randn_like(out)  # zero in E5M2 without a scale
        out.backward(grad)
        bits = layer.weight.detach().cpu().numpy().view("int32").tolist()
        factors = torch.tensor([1 + sum(row) * 40503 % 2**16 / 2**16 for row in bits])
        x8 = through_fp8(x.reshape(-1, 80), torch.float8_e4m3fn)
        w8 = (
            through_fp8(layer.weight.cpu() / factors[:, None], torch.float8_e4m3fn)
            * factors[:, None]
        )
        g8 = through_fp8(grad.reshape(-1, 48).cpu() * factors, torch.float8_e5m2) / factors
        errors = {
            "out": relative_error(out.reshape(-1, 48), x8 @ w8.T + layer.bias.cpu().double()),
            "dx": relative_error(x.grad.reshape(-1, 80), g8 @ w8),
            "dw": relative_error(layer.weight.grad, g8.T @ x8),
            "db": relative_error(layer.bias.grad, grad.reshape(-1, 48).double().sum(0)),
        }
        # TE is handed the dithered tensors in BF16, which tips a few values over to the next code.
        limit = 0.025 if self.engine == "te" and mode != "fp32" else 0.015
        assert max(errors.values()) < limit, errors  # without FP8's rounding they are over 0.03

    @pytest.mark.parametrize(("kind", "count"), [("gpt2", 8), ("llama", 14)])
    def test_a_hugging_face_model_learns_generates_and_loads_back(self, kind, count):
        plain = language_model(kind).to(self.device)
        model, report = self.convert(copy.deepcopy(plain))
        assert len(report.converted) == count, report
        assert list(report.left) == ["lm_head"], report
        assert ("tied" in report.left["lm_head"]) == (kind == "gpt2"), report
        tokens = torch.randint(96, (3, 11), device=self.device)
        for each in plain, model:
            next_token_loss(each, tokens).backward()
        assert 0.005 < relative_error(gradients(model), gradients(plain)) < 0.2

        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                loss = next_token_loss(model, tokens)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] - 0.7, losses
        with quiet_transformers():
            assert model.generate(tokens[:1, :5], max_new_tokens=3).shape == (1, 8)
        plain.load_state_dict(model.state_dict())
        assert next_token_loss(plain, tokens).item() < losses[0] - 0.7

    def test_torchs_encoder_stays_in_fp8_during_inference(self):
        torch.manual_seed(0)
        block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        plain = nn.TransformerEncoder(block, 2).to(self.device)
        model, report = self.convert(copy.deepcopy(plain))
        assert report.converted == [f"layers.{i}.linear{j}" for i in (0, 1) for j in (1, 2)]
        assert "bypasses" in report.left["layers.0.self_attn.out_proj"]
        assert "layers.0.self_attn.in_proj" in report.left
        x = torch.randn(3, 7, 32, device=self.device)
        padding = (torch.arange(7) >= torch.tensor([[7], [5], [2]])).to(self.device)
        reference, training = (m(x, src_key_padding_mask=padding) for m in (plain, model))
        with torch.inference_mode():
            inference = model.eval()(x, src_key_padding_mask=padding)
        assert relative_error(inference, training) < relative_error(inference, reference) / 2
        assert relative_error(inference, reference) < 0.05

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing_and_accumulation_change_no_gradient(self, reentrant):
        model, _ = self.convert(mlp(), keep_head=False)
        x = torch.randn(24, 32, device=self.device, requires_grad=True)
        model(x).square().mean().backward()
        once = gradients(model)
        checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()
        assert once.abs().sum() > 0
        assert relative_error(gradients(model), 2 * once) < 1e-5

    def test_copies_own_their_weights(self):
        model, _ = self.convert(mlp(), keep_head=False)
        x = torch.randn(16, 32, device=self.device)
        before = model(x)
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert torch.equal(twin(x), before)
            nn.init.zeros_(twin[2].weight)
            assert torch.equal(twin(x), twin[2].bias.expand(16, 32))
            assert torch.equal(model(x), before)

    def test_gradients_pass_through_a_frozen_layer(self):
        model, _ = self.convert(mlp(), keep_head=False)
        x = torch.randn(16, 32, device=self.device)
        model(x).sum().backward()
        expected = model[0].weight.grad
        model.zero_grad()
        model[2].requires_grad_(False)
        model(x).sum().backward()
        assert model[2].weight.grad is None
        assert relative_error(model[0].weight.grad, expected) < 1e-5

    def test_half_precision_works_and_shows_an_overflow(self):
        layer, _ = self.convert(nn.Linear(32, 32, bias=False))
        x = torch.randn(16, 32, device=self.device)
        exact, out = x @ layer.weight.T, layer.half()(x.half())
        assert out.dtype == torch.float16
        assert 0.02 < relative_error(out, exact) < 0.05  # two roundings of 2.6% each
        grad = torch.ones_like(out)
        grad[3, 5] = torch.inf
        out.backward(grad)
        assert not layer.weight.grad.isfinite().all()

    def test_no_tokens_and_all_zeros(self):
        layer, _ = self.convert(nn.Linear(32, 16))
        assert layer(torch.zeros(2, 0, 32, device=self.device)).shape == (2, 0, 16)
        out = layer(torch.zeros(16, 32, device=self.device))
        out.backward(torch.zeros_like(out))
        assert torch.equal(out, layer.bias.expand(16, 16))
        assert not layer.weight.grad.any()

"""A small update must reach the matmuls, the masters and the merged weights at its true size."""

import copy
import io

import pytest
import torch
from llama_checks import fused, loss_and_grads, small, tokens, with_lora, worst
from torch import nn

import helpers
from helpers.analysis.measure import relative_error

WIDE = {"hidden_size": 384, "intermediate_size": 768, "num_hidden_layers": 1}


def on_fp8_grid(weight, dims):
    scale = weight.abs().amax(dims, keepdim=True) / 448
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


# The values that a released model's weights can have.
GRIDS = {
    "bf16": lambda weight: weight.bfloat16().float(),
    "fp16": lambda weight: weight.half().float(),
    "fp8 rows": lambda weight: on_fp8_grid(weight, 1),
    "fp8 tensor": lambda weight: on_fp8_grid(weight, (0, 1)),
    "fp8 unscaled": lambda weight: (256 * weight).to(torch.float8_e4m3fn).float() / 256,
}


def share_seen(weight, rounded, size=1e-3):
    """How much of a random update shows in `rounded(weight)`, along that update."""
    update = size * weight.std() * torch.randn_like(weight).sign()
    seen = rounded(weight + update) - rounded(weight)
    return ((seen * update).sum() / update.square().sum()).item()


def learn(model, ids, lr, steps):
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr)
    for _ in range(steps):
        loss_and_grads(model, ids)
        optimizer.step()


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


class UpdateChecks:
    device = "cpu"

    @pytest.mark.parametrize("grid", GRIDS)
    def test_a_fused_layer_sees_an_update_at_its_true_size(self, grid):
        from helpers.llama import ops_for

        torch.manual_seed(0)
        weight = GRIDS[grid](0.05 * torch.randn(8192, 256, device=self.device))
        ops = ops_for("fused" if self.device == "cuda" else "emulated", weight)

        def rounded(weight):
            codes, scales = ops.cast_weights([weight])
            return codes.float() * scales

        assert share_seen(weight, rounded) == pytest.approx(1, abs=0.15)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_a_weight_s_rounding_errors_average_out_as_it_trains(self, dtype):
        """So the masters have no lasting error that they could learn to cancel."""
        from helpers.llama import ops_for

        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(64, 256, device=self.device).bfloat16().to(dtype))
        ops, errors = ops_for("fused" if self.device == "cuda" else "emulated", weight), []
        with torch.no_grad():
            for _ in range(100):
                weight[:, 0] = torch.rand(64)  # the other columns stay as they are
                codes, scales = ops.cast_weights([weight])
                assert torch.equal(scales, ops.cast_weights([copy.deepcopy(weight)])[1])
                errors.append((codes.float() * scales - weight)[:, 1:])
        assert errors[0].norm() < 0.03 * weight.norm()
        assert torch.stack(errors).mean(0).norm() < 0.13 * errors[0].norm()  # 0.1 if independent

    def test_frozen_released_weights_get_the_scales_that_export_uses(self):
        from helpers.llama import ops_for

        weight = torch.randn(64, 256, device=self.device).bfloat16()
        ops = ops_for("fused" if self.device == "cuda" else "emulated", weight)
        for each in weight, weight.float():
            assert ops.cast_weights([each]).data.float().abs().amax(1).eq(448).all()

    @pytest.mark.parametrize("grid", ["bf16", "fp8 rows", "fp8 tensor"])
    @pytest.mark.parametrize("recipe", ["current", "block", "mxfp8"])
    def test_a_drop_in_layer_sees_an_update_at_its_true_size(self, recipe, grid):
        torch.manual_seed(0)
        layer = nn.Linear(256, 8192, bias=False, device=self.device)
        helpers.convert(layer, recipe=recipe)

        @torch.no_grad()
        def rounded(weight):
            layer.weight.copy_(weight)
            return layer(torch.eye(256, device=self.device)).T

        weight = GRIDS[grid](0.05 * torch.randn_like(layer.weight))
        assert share_seen(weight, rounded) == pytest.approx(1, abs=0.15)

    @pytest.mark.parametrize("options", [{}, {"fuse": True}, {"fuse": True, "keep_head": False}])
    def test_a_model_loaded_in_bf16_learns_as_one_in_fp32_does(self, options):
        start, ids = small(device=self.device).bfloat16(), tokens(self.device)
        model, report = helpers.convert(copy.deepcopy(start), **options)
        assert report.master_bytes == weight_bytes(start)
        assert f"{report.master_bytes:,} bytes" in str(report)
        exact = copy.deepcopy(start).float()
        for each in model, exact:
            learn(each, ids, 2e-5, 3)
        for name, weight in start.named_parameters():
            moved = [(each.get_parameter(name) - weight).abs().mean() for each in (model, exact)]
            assert (moved[0] / moved[1]).item() == pytest.approx(1, abs=0.1), name

    @pytest.mark.parametrize("fuse", [False, True])
    @pytest.mark.parametrize("frozen", ["nothing", "embed_tokens", "k_proj", "q_proj", "norm"])
    def test_with_masters_it_still_computes_in_bf16_with_no_autocast(self, frozen, fuse):
        plain, ids = small(device=self.device).bfloat16(), tokens(self.device)
        for name, weight in plain.named_parameters():
            weight.requires_grad_(frozen not in name)
        model, report = helpers.convert(copy.deepcopy(plain), fuse=fuse)
        assert len(report.fused) == 2 * fuse
        assert all((w.dtype == torch.float32) == w.requires_grad for w in model.parameters())
        assert model(ids).logits.dtype == torch.bfloat16
        model(ids, labels=ids).loss.backward()
        grads = {name: w.grad for name, w in model.named_parameters() if w.requires_grad}
        assert worst(grads, loss_and_grads(plain.float(), ids)[1]) < 0.25
        helpers.convert(model, "fp32")
        assert relative_error(model(ids).logits, plain(ids).logits) < 0.02

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_merge_into_stored_weights_keeps_a_small_update(self, dtype):
        plain = with_lora(small(device=self.device, **WIDE).to(dtype), lora_alpha=0.005)
        merged = fused(plain, store_frozen=True).merge_and_unload()
        name = "model.layers.0.mlp.up_proj"
        layer = plain.base_model.model.get_submodule(name)
        update = layer.get_delta_weight("default")
        kept = merged.get_submodule(name).weight.float() - layer.base_layer.weight
        assert update.abs().mean() < 0.001 * layer.base_layer.weight.abs().mean()
        assert ((kept * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.1)
        assert {weight.dtype for weight in merged.parameters()} == {dtype}

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_stored_weights_lose_nothing_and_stay_small(self, dtype):
        plain, ids = with_lora(small(device=self.device).to(dtype)), tokens(self.device)
        model = fused(plain, store_frozen=True)
        size, logits = weight_bytes(model), model(ids).logits
        for change in [
            lambda: (model.merge_adapter(), model(ids), model.unmerge_adapter()),
            lambda: (model.merge_adapter(safe_merge=True), model.unmerge_adapter()),
            lambda: model.load_state_dict(plain.state_dict()),
            lambda: helpers.convert(model, fuse=True, store_frozen=True),
            lambda: model.cpu().to(self.device),
        ]:
            change()
            assert weight_bytes(model) == size < 0.8 * weight_bytes(plain)
            assert torch.equal(model(ids).logits, logits)
        mlp = model.base_model.model.model.layers[0].mlp
        codes = mlp.gate_proj.base_layer.weight, mlp.up_proj.base_layer.weight
        assert codes[1].data_ptr() == codes[0].data_ptr() + codes[0].nbytes  # so no call copies
        for _ in range(2):
            found, expected = model.state_dict(), plain.state_dict()
            torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
            helpers.convert(model, "fp32")

    @pytest.mark.parametrize(
        "cast",
        [
            lambda model: model.type(torch.bfloat16),
            lambda model: model.to(torch.bfloat16),
            lambda model: model.half(),
            lambda model: model.double().type(torch.float32),
        ],
    )
    def test_a_cast_gives_stored_weights_the_values_that_plain_ones_get(self, cast):
        plain, ids = small(device=self.device).requires_grad_(False), tokens(self.device)
        model = cast(fused(plain, store_frozen=True))
        found, expected = model.state_dict(), cast(plain).state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
        assert relative_error(model(ids).logits, plain(ids).logits) < 0.15

    @pytest.mark.parametrize("kind", ["drop-in", "fused", "fp8 head", "stored", "masters"])
    def test_compare_runs_the_reference_without_fp8_and_leaves_it_so(self, kind):
        plain, ids = small(device=self.device), tokens(self.device)
        plain = with_lora(plain) if kind == "stored" else plain
        plain = plain.bfloat16() if kind == "masters" else plain
        options = {"fuse": kind != "drop-in", "keep_head": kind != "fp8 head"}
        model = helpers.convert(copy.deepcopy(plain), store_frozen=kind == "stored", **options)[0]
        before, pickled = model(ids).logits, io.BytesIO()
        assert helpers.compare(model, plain.float(), ids).kl < 1e-7
        cost = helpers.compare(model, model, ids).kl
        assert cost == pytest.approx(helpers.compare(plain, model, ids).kl) and cost > 1e-4
        torch.save(model, pickled)
        assert torch.equal(model(ids).logits, before) and b"paused" not in pickled.getvalue()

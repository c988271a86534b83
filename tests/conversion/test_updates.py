from pathlib import Path

import pytest
import torch
import transformers as hf
from llama_checks import fused, small, tokens, with_lora
from update_checks import GRIDS, UpdateChecks, share_seen

import helpers
from helpers.errors import SettingError
from helpers.llama import emulated_ops
from helpers.llama.projection import Projection
from helpers.numerics.recipes import RECIPES


class TestUpdates(UpdateChecks):
    pass


@pytest.mark.parametrize(("grid", "low", "high"), [("bf16", 2, 20), ("fp8 unscaled", 0, 0.1)])
def test_the_measure_shows_what_a_power_of_two_scale_does(grid, low, high):
    torch.manual_seed(0)
    weight = GRIDS[grid](0.05 * torch.randn(2048, 256))
    assert low <= share_seen(weight, GRIDS["fp8 unscaled"]) <= high


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "delayed"])
def test_the_other_recipes_see_an_update_at_its_true_size(name):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 16384, bias=False)
    helpers.convert(layer, RECIPES[name].precision, recipe=name)

    @torch.no_grad()
    def rounded(weight):
        layer.weight.copy_(weight)
        return layer(torch.eye(256)).T

    weight = GRIDS["bf16"](0.05 * torch.randn_like(layer.weight))
    assert share_seen(weight, rounded) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("options", [{}, {"fuse": True}])
def test_a_model_that_is_still_quantized_is_refused(options, used, tmp_path):
    folder = helpers.export(small(), tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    if used:  # this widens its weights, but it goes on rounding its inputs
        model(tokens())
    with pytest.raises(SettingError, match="dequantize=True"):
        helpers.convert(with_lora(model), **options)
    with pytest.raises(SettingError, match="reference rounds to FP8"):
        helpers.compare(model, small(), tokens())
    pytest.importorskip("transformers", "5.23")  # before that, it goes on rounding
    widen = hf.CompressedTensorsConfig(dequantize=True)
    with pytest.warns(UserWarning, match="quantization_config"):
        model = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=widen)
    assert helpers.convert(with_lora(model), **options)[1].converted


@pytest.mark.parametrize("lora", [False, True])
def test_stored_and_converted_models_export_the_plain_model_s_bytes(lora, tmp_path):
    plain = with_lora(small().bfloat16()) if lora else small().bfloat16()
    models = {"plain": plain, "fused": fused(plain, store_frozen=lora)}
    files = [helpers.export(m, tmp_path / name) / "model.safetensors" for name, m in models.items()]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_gpt_in_fp8_is_a_reference_in_fp32():
    model, ids = helpers.build_model("tiny", "fp8", "emulated"), tokens(shape=(3, 32)) % 256
    assert helpers.compare(model, helpers.build_model("tiny", "fp32"), ids).kl == 0


def test_layers_that_were_pickled_with_one_scale_keep_their_weights():
    path = Path(__file__).parents[1] / "fixtures" / "stored-linears-5055333.pt"
    saved = torch.load(path, weights_only=False)
    torch.testing.assert_close(saved["layers"].state_dict(), saved["state"], rtol=0, atol=0)
    identity = emulated_ops.cast(
        torch.eye(48), Projection(emulated_ops, *saved["layers"]).input_forms
    )
    out = Projection(emulated_ops, *saved["layers"]).output(identity, torch.bfloat16)
    assert torch.equal(out.T, torch.cat(list(saved["state"].values())))

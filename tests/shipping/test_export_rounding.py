"""What a fine-tune learned is in the folder, whatever grid its weights started on."""

import copy

import peft
import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import FloatQuantizationCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from llama_checks import small, tokens
from safetensors.torch import load_file

import helpers
from helpers.analysis.measure import relative_error
from helpers.numerics.updates import fp8_rows, narrowed

pytestmark = pytest.mark.filterwarnings("ignore")
SCALES = {
    "row": lambda w: (w.abs().amax(1, keepdim=True) / 448).bfloat16().float(),
    "tensor": lambda w: w.abs().max() / 448,
    "power of two": lambda w: (w.abs().max() / 448).log2().ceil().exp2(),
}


def matrix(seed, shape=(512, 384)):
    """Its tails are heavy, and its rows differ in size, as in a real model."""
    torch.manual_seed(seed)
    return 0.03 * torch.randn(shape) * (0.3 * torch.randn(shape) + torch.randn(shape[0], 1)).exp()


def on_grid(weight, grid):
    scale = SCALES[grid](weight)
    return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def rounded(weight):
    codes, scale = fp8_rows(weight, weight.abs().amax(1, keepdim=True) / 448, torch.bfloat16)
    return codes.float() * scale


def share(kept, update):
    return ((kept * update).sum() / update.square().sum()).item()


def dequantized(folder, dtype=None):
    pytest.importorskip("transformers", "5.23")  # before that, it goes on rounding
    widen = hf.CompressedTensorsConfig(dequantize=True)
    return hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=widen, dtype=dtype)


def linears(model):
    found = [w for name, w in model.named_parameters() if name.endswith("proj.weight")]
    return torch.cat([weight.detach().float().flatten() for weight in found])


@pytest.mark.parametrize("grid", SCALES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [0, 0.003, 0.01, 0.03, 0.1])
def test_an_update_of_any_size_survives_from_any_grid(grid, dtype, size):
    for seed in range(3):
        start = on_grid(matrix(seed), grid).to(dtype).float()
        rows = start.std(1, keepdim=True)
        update = size * rows * torch.randn_like(start)
        got = rounded(start + update)
        if size:
            assert share((got - start) / rows, update / rows) == pytest.approx(1, abs=0.08)
        # Nearest rounding of ordinary weights costs 2.6%.
        limit = {0: 0.005, 0.003: 0.02}.get(size, 0.037)
        assert relative_error(got / rows, (start + update) / rows) < limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(512, 384), (2000, 16), (4, 2000), (8, 8), (5, 1)], ids=str)
def test_ordinary_weights_are_rounded_as_compressed_tensors_does(dtype, shape):
    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    for seed in range(10):
        weight = matrix(seed, shape).to(dtype).float()
        weight[:, 1:] *= torch.rand(shape[1] - 1) > seed / 10  # pruned
        weight[0, 0] = 8192  # the rest of its row is nearly zero
        layer = {"weight": weight, "weight_scale": SCALES["row"](weight)}
        codes = FloatQuantizationCompressor.compress(layer, scheme)["weight"]
        assert torch.equal(rounded(weight), codes.float() * layer["weight_scale"])
        assert torch.equal(narrowed(weight, torch.bfloat16), weight.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["lora", "dora", "merged", "full"])
def test_a_fine_tune_of_a_dequantized_folder_is_kept(kind, dtype, tmp_path):
    model = dequantized(helpers.export(small(), tmp_path / "base"), dtype)
    start = linears(model)
    if kind == "full":
        model.float()
    else:
        adapters = peft.LoraConfig(target_modules="all-linear", use_dora=kind == "dora")
        model = peft.get_peft_model(model, adapters)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4 if kind == "full" else 1e-3)
    model(tokens(), labels=tokens()).loss.backward()
    optimizer.step()
    model = model.merge_and_unload() if kind == "merged" else model
    wide = copy.deepcopy(model).float()
    update = linears(wide.merge_and_unload() if kind in ("lora", "dora") else wide) - start
    assert update.norm() < 0.005 * start.norm()  # a twentieth of a step
    shipped = dequantized(helpers.export(model, tmp_path / "tuned"), torch.float32)
    assert share(linears(shipped) - start, update) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_untrained_folder_keeps_its_codes(dtype, tmp_path):
    first = helpers.export(small("qwen2"), tmp_path / "first")
    second = helpers.export(dequantized(first, dtype), tmp_path / "second")
    old, new = (load_file(folder / "model.safetensors") for folder in (first, second))
    for name in old:
        slack = 2**-7 if name.endswith("_scale") else 0
        torch.testing.assert_close(new[name].float(), old[name].float(), rtol=slack, atol=0)


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_on_a_bf16_model_are_merged_in_fp32(dora, tmp_path):
    adapters = peft.LoraConfig(target_modules="all-linear", use_dora=dora)
    model = peft.get_peft_model(small().bfloat16(), adapters)
    for name, weight in model.named_parameters():
        weight.data += 1e-4 * torch.randn_like(weight) * ("lora_B" in name)
    wide = copy.deepcopy(model).float().merge_and_unload()
    folders = helpers.export(model, tmp_path / "a"), helpers.export(wide, tmp_path / "b")
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_of_a_16_bit_model_keep_their_update_and_their_tie(dtype, tmp_path):
    model = small("qwen2", vocab_size=2048).to(dtype).float()
    table = model.get_input_embeddings().weight.data
    start, update = table.clone(), 0.001 * torch.finfo(dtype).eps * torch.randn_like(table)
    table += update
    stored = load_file(helpers.export(model, tmp_path, dtype=dtype) / "model.safetensors")
    assert "lm_head.weight" not in stored
    assert share(table.to(dtype) - start, update) < 0.3
    assert share(stored["model.embed_tokens.weight"] - start, update) == pytest.approx(1, abs=0.1)


def test_the_draws_are_private_and_differ_between_tensors():
    start = on_grid(matrix(0), "row")
    first, second = (start + 0.01 * start.abs() * (1 + each) for each in (0, 0.001))
    first[:, ::2] = second[:, ::2] = start[:, ::2]
    before, state = first.clone(), torch.get_rng_state()
    got = rounded(first)
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(first, before)
    torch.manual_seed(1)
    assert torch.equal(rounded(first), got)
    assert abs(share(rounded(second) - second, got - first)) < 0.2

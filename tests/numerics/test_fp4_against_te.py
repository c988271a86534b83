"""NVFP4 against Transformer Engine's reference quantizer, which needs TE but no GPU."""

from dataclasses import replace

import pytest
import torch

from helpers import fake_quantize
from helpers.hardware import te_probe
from helpers.numerics.quantizers import SmallBlockQuantizer
from helpers.numerics.recipes import RECIPES


@pytest.fixture(scope="module")
def reference():
    if (install := te_probe.load()).status != "working":
        pytest.skip(install.reason)
    from transformer_engine.pytorch.custom_recipes import reference_nvfp4

    return reference_nvfp4


def by_te(reference, x, rows=1, rotate=False):
    """The values that TE's codes and scales stand for, along the rows and down the columns."""
    quantizer = reference.NVFP4QuantizerRef(
        reference.reference_utils.Fp4Formats.E2M1, quant_tile_shape=(rows, 16), with_rht=rotate
    )

    def decode(packed, scales, largest):
        codes = reference.cast_from_fp4x2(packed, torch.float32)
        scales = scales.float().repeat_interleave(16, 1)[: len(codes), : codes.shape[1]]
        return codes * scales * (1 / torch.div(torch.tensor(448.0 * 6), largest))

    q = quantizer.quantize(x)
    along_rows = decode(q.data, q.scale, q.global_amax_row)
    return along_rows, decode(q.data_t, q.scale_t, q.global_amax_col).T


def sample(shape, seed, size=1.0):
    normal, spread = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    x = size * normal * (seed * spread).exp()
    x[:16, :16] = 0
    return x.bfloat16().float()  # short mantissas make ties common


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("shape", [(128, 256), (34, 70)])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_fake_quantize_equals_te(reference, size, shape, square):
    for seed in range(5):
        x = sample(shape, seed, size)
        expected, _ = by_te(reference, x, rows=16 if square else 1)
        assert torch.equal(fake_quantize(x, "nvfp4", square=square), expected)


@pytest.mark.parametrize("role", ["input", "weight", "grad"])
@pytest.mark.parametrize("remedies", [False, True])
def test_each_operand_is_tes_in_both_directions(reference, role, remedies):
    recipe = replace(RECIPES["nvfp4"], stochastic=False, hadamard=remedies, square=remedies)
    quantizer, weight = SmallBlockQuantizer(recipe, role), role == "weight"
    # Whole numbers, so that the order of the rotation's sums cannot matter.
    x = sample((64, 96), 1, size=100).round()
    expected = by_te(reference, x, 16 if remedies and weight else 1, remedies and not weight)
    along_rows = quantizer(x, True)
    assert torch.equal(along_rows, expected[0])
    assert torch.equal(quantizer.down_columns(x, along_rows), expected[1])


@pytest.mark.parametrize("off", [None, "stochastic", "hadamard", "square"])
def test_each_switch_reaches_tes_recipe(reference, off):
    from helpers.engines.te import te_recipe

    theirs = te_recipe(replace(RECIPES["nvfp4"], **({off: False} if off else {})))
    assert theirs.nvfp4() and te_recipe(RECIPES["mxfp8"]).mxfp8()
    assert theirs.fp4_quant_bwd_grad.stochastic_rounding == (off != "stochastic")
    assert theirs.fp4_quant_fwd_inp.random_hadamard_transform == (off != "hadamard")
    assert theirs.fp4_quant_fwd_weight.fp4_2d_quantization == (off != "square")

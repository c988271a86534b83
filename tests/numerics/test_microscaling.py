"""MX against gfloat, NVFP4 against its definition, stochastic rounding and the rotation."""

import math

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import FORMATS, fake_quantize
from helpers.analysis.measure import relative_error
from helpers.errors import SettingError
from helpers.numerics.microscaling import hadamard_matrix, rotate_columns
from helpers.numerics.scaling import snap_randomly_

SCHEMES = ("mxfp8", "mxfp4", "nvfp4")
MX = [
    ("mxfp8", "e4m3", formats.format_info_mxfp8_e4m3),
    ("mxfp8", "e5m2", formats.format_info_mxfp8_e5m2),
    ("mxfp4", "e2m1", formats.format_info_mxfp4_e2m1),
]


def heavy_tailed(*shape, seed=0):
    normal, spread = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    return normal * spread.exp()


def by_gfloat(x, info, rule):
    def scale_up(_, values):
        scale = 2.0**-127
        while np.abs(values).max() > scale * info.etype.max:
            scale *= 2
        return scale

    scale = gfloat.compute_scale_amax if rule == "ocp" else scale_up
    rows = [gfloat.quantize_block(info, row, scale) for row in x.double().numpy()]
    return torch.from_numpy(np.stack(rows))


@pytest.mark.parametrize("rule", ["ocp", "up"])
@pytest.mark.parametrize(("scheme", "fmt", "info"), MX, ids=[case[1] for case in MX])
def test_mx_equals_gfloat(scheme, fmt, info, rule):
    x = heavy_tailed(30, 32) * torch.logspace(-42, 34, 30, dtype=torch.float64)[:, None].float()
    ties = torch.arange(-16, 16) / 4
    edges = torch.tensor([FORMATS[fmt].max, 4.0]).repeat(3)
    edges = edges.nextafter(edges * torch.tensor([0, 0, 1, 1, 2, 2]))
    x = torch.cat([x, ties[None], torch.zeros(1, 32), edges[:, None] * torch.linspace(0, 1, 32)])
    ours = fake_quantize(x.view(-1, 64), scheme, fmt=fmt, rule=rule)
    assert torch.equal(ours.view(-1, 32).double(), by_gfloat(x, info, rule))


@settings(max_examples=40)
@given(st.lists(st.floats(-(2.0**120), 2.0**120, width=32), min_size=32, max_size=32))
def test_any_mxfp4_block_equals_gfloat(values):
    x = torch.tensor([values])
    assert torch.equal(fake_quantize(x, "mxfp4").double(), by_gfloat(x, MX[2][2], "ocp"))


def test_the_ocp_rule_is_the_default_and_clips():
    x = torch.tensor([7.5, 0.5])
    assert fake_quantize(x, "mxfp4").tolist() == [6, 0.5]
    assert fake_quantize(x, "mxfp4", rule="up").tolist() == [8, 0]


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_nvfp4_follows_its_definition(size, square):
    x = heavy_tailed(40, 56).double().numpy() * size
    tensor_scale, rows = np.abs(x).max() / (448 * 6), 16 if square else 1
    expected = np.empty_like(x)
    for i in range(0, 40, rows):
        for j in range(0, 56, 16):
            block = x[i : i + rows, j : j + 16] / tensor_scale
            scale = float((np.abs(block).max() / 6).astype(ml_dtypes.float8_e4m3fn))
            codes = (block / scale).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(float)
            expected[i : i + rows, j : j + 16] = codes * scale * tensor_scale
    ours = fake_quantize(torch.from_numpy(x), "nvfp4", square=square)
    np.testing.assert_allclose(ours, expected, rtol=1e-6)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("option", [None, "square", "stochastic", "hadamard"])
def test_zeros_and_awkward_shapes(scheme, option):
    options = {option: True} if option else {}
    for shape in (), (0,), (3, 0), (1,), (37,), (5, 70), (2, 3, 33):
        assert torch.equal(fake_quantize(torch.zeros(shape), scheme, **options), torch.zeros(shape))
        x = heavy_tailed(*shape)
        before = x.clone()
        assert fake_quantize(x, scheme, **options).shape == shape
        assert torch.equal(x, before)
    torch.manual_seed(0)
    x = heavy_tailed(70, 70)
    x[:32, :32] = 0
    result = fake_quantize(x, scheme, **options)
    assert not result[:32, :32].any() and relative_error(result, x) < 0.4


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_short_block_is_rounded_as_if_filled_with_zeros(scheme):
    x = heavy_tailed(3, 64)
    x[:, 41:] = 0
    assert torch.equal(fake_quantize(x[:, :41], scheme), fake_quantize(x, scheme)[:, :41])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("stochastic", [False, True])
def test_nan_stays_nan_and_spares_other_blocks(scheme, stochastic):
    x = torch.ones(2, 32)
    x[0, 0] = math.nan
    result = fake_quantize(x, scheme, stochastic=stochastic)
    assert result[0, 0].isnan()
    assert (result[1] - 1).abs().max() < 0.35  # at worst, a 6 is rounded to its neighbour, 4


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_square_blocks_commute_with_transposing(scheme):
    x = heavy_tailed(70, 96)
    for square in False, True:
        one, other = (fake_quantize(t, scheme, square=square) for t in (x, x.T))
        assert torch.equal(one, other.T) == square


@pytest.mark.parametrize(
    ("value", "neighbours"),
    [(0.1, {0, 0.5}), (-0.1, {0, -0.5}), (1.9, {1.5, 2}), (-4.5, {-4, -6}), (3, {3}), (6, {6})],
)
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(value, neighbours):
    torch.manual_seed(0)
    draws = snap_randomly_(torch.full((100_000,), float(value)), FORMATS["e2m1"])
    assert set(draws.tolist()) == neighbours
    assert abs(draws.mean() - value) <= 4 * draws.std() / len(draws) ** 0.5


@pytest.mark.parametrize("scheme", [*SCHEMES, "fp8-tensor", "fp8-block"])
def test_stochastic_rounding_follows_the_global_seed(scheme):
    def draw(seed):
        torch.manual_seed(seed)
        return fake_quantize(heavy_tailed(256), scheme, stochastic=True)

    assert torch.equal(draw(0), draw(0)) and not torch.equal(draw(0), draw(1))


@pytest.mark.parametrize("size", [1, 2, 16, 32, 128])
def test_the_rotation_is_flat_and_cancels_in_a_matmul(size):
    matrix = hadamard_matrix(size)
    torch.testing.assert_close(matrix.abs(), torch.full((size, size), size**-0.5))
    a, b = heavy_tailed(50, 7), heavy_tailed(50, 9, seed=1)
    assert relative_error(rotate_columns(a, matrix).T @ rotate_columns(b, matrix), a.T @ b) < 1e-5


def test_rotating_back_returns_to_the_original_values():
    x = heavy_tailed(8, 50)
    assert relative_error(fake_quantize(x, "fp8-block", fmt="fp16", hadamard=True), x) < 1e-3


@pytest.mark.parametrize(
    ("scheme", "options", "remedy"),
    [
        ("fp4", {}, "nvfp4"),
        ("nvfp4", {"fmt": "e4m3"}, "Leave fmt out"),
        ("mxfp8", {"fmt": "e2m1"}, "e4m3 or e5m2"),
        ("mxfp4", {"rule": "ceil"}, "ocp, up"),
        ("nvfp4", {"rule": "up"}, "Only the MX"),
        ("fp8-tensor", {"hadamard": True}, "fp8-block"),
    ],
)
def test_options_that_do_not_apply_are_refused(scheme, options, remedy):
    with pytest.raises(SettingError, match=remedy):
        fake_quantize(torch.ones(4), scheme, **options)


def test_a_hadamard_matrix_needs_a_power_of_two():
    with pytest.raises(SettingError, match="power of two"):
        hadamard_matrix(24)

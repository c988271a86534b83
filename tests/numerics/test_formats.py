"""Formats and rounding, against ml_dtypes and exact rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers.errors import SettingError
from helpers.numerics.formats import FORMATS, round_to

ORACLES = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
names = st.sampled_from(list(FORMATS))
singles = st.floats(width=32, allow_nan=False)
# The oracles warn of the overflows and NaNs that these tests ask them for.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value):RuntimeWarning")


def every_code(name):
    bits = ml_dtypes.finfo(ORACLES[name]).bits
    codes = np.arange(2**bits, dtype=np.uint16 if bits > 8 else np.uint8)
    return codes.view(ORACLES[name]).astype(np.float32)


def grid_and_ties(name):
    """The non-negative values, and the tie above each: the last decides what overflows."""
    values = every_code(name).astype(np.float64)
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    above = np.append(grid[1:], 2 * grid[-1] - grid[-2])
    return grid, (grid + above) / 2


def with_neighbours(values):
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    return np.concatenate([values, -values])


def assert_same(ours, expected):
    ours, expected = ours.numpy(), np.asarray(expected, dtype=np.float32)
    np.testing.assert_array_equal(ours, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(ours[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("name", ORACLES)
def test_every_code_and_tie_and_their_neighbours(name, saturate):
    extremes = [np.finfo(np.float32).max, np.inf]
    x = with_neighbours(np.concatenate([*grid_and_ties(name), extremes]).astype(np.float32))
    top = float(ml_dtypes.finfo(ORACLES[name]).max)
    expected = (x.clip(-top, top) if saturate else x).astype(ORACLES[name])
    assert_same(round_to(torch.from_numpy(x), name, saturate=saturate), expected)


@pytest.mark.parametrize("name", ORACLES)
def test_fp64_beside_a_tie_is_not_rounded_twice(name):
    grid, ties = grid_and_ties(name)
    assert_same(round_to(torch.from_numpy(np.nextafter(ties[:-1], 0)), name), grid[:-1])
    assert_same(round_to(torch.from_numpy(np.nextafter(ties[:-1], np.inf)), name), grid[1:])


def test_tf32_equals_integer_rounding_of_the_bits():
    kept = np.arange(0, 0x7F80_0000, 1 << 13, dtype=np.uint32)
    x = with_neighbours(np.concatenate([kept, kept + (1 << 12)]).view(np.float32))
    bits = x.view(np.uint32)
    expected = ((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13).view(np.float32)
    assert_same(round_to(torch.from_numpy(x), "tf32", saturate=False), expected)


@given(st.floats())
def test_fp32_equals_numpy(value):
    assert_same(round_to([value], "fp32", saturate=False), [np.float32(value)])


@pytest.mark.parametrize("name", ORACLES)
def test_limits_equal_the_oracles(name):
    fmt, info = FORMATS[name], ml_dtypes.finfo(ORACLES[name])
    ours = fmt.bits, fmt.max, fmt.min_normal, fmt.min_subnormal, fmt.epsilon
    theirs = info.bits, info.max, info.smallest_normal, info.smallest_subnormal, info.eps
    assert ours == tuple(map(float, theirs))


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_nan_and_the_sign_of_zero_survive(name, saturate):
    x = torch.tensor([math.nan, 0.0, -0.0, 1e-60, -1e-60], dtype=torch.float64)
    for values in x, x.float():
        assert_same(round_to(values, name, saturate=saturate), [math.nan, 0.0, -0.0, 0.0, -0.0])


@pytest.mark.parametrize("name", FORMATS)
def test_infinity_saturates_by_default(name):
    top = FORMATS[name].max
    assert_same(round_to(torch.tensor([math.inf, -math.inf]), name), [top, -top])


def test_465_is_448_unless_saturation_is_off():
    x = torch.tensor([464.0, 465.0])
    assert_same(round_to(x, "e4m3"), [448, 448])
    assert_same(round_to(x, "e4m3", saturate=False), [448, math.nan])


@pytest.mark.parametrize("name", ORACLES)
def test_decode_equals_the_oracle_and_encode_undoes_it(name):
    fmt, expected = FORMATS[name], every_code(name)
    assert_same(torch.tensor([fmt.decode(code) for code in range(len(expected))]), expected)
    finite = np.flatnonzero(np.isfinite(expected)).tolist()
    for code in finite[:: 1 if fmt.bits <= 8 else 61]:
        assert fmt.encode(float(expected[code])) == code


@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_fp32_codes_are_the_machines_own(value):
    assert FORMATS["fp32"].encode(value) == np.float32(value).view(np.uint32)


@given(singles, names)
def test_no_neighbouring_code_is_nearer(value, name):
    fmt = FORMATS[name]
    value = min(abs(value), fmt.max)
    rounded, code = round_to(torch.tensor(value), name).item(), fmt.encode(value)
    assert fmt.decode(code) == rounded
    miss = abs(Fraction(rounded) - Fraction(value))
    for other in {max(code - 1, 0), min(code + 1, fmt.encode(fmt.max))} - {code}:
        other_miss = abs(Fraction(fmt.decode(other)) - Fraction(value))
        assert miss < other_miss or (miss == other_miss and code % 2 == 0)


@given(st.lists(singles, min_size=1), names)
def test_rounding_is_monotonic_symmetric_and_idempotent(values, name):
    x = torch.tensor(sorted(values))
    rounded = round_to(x, name)
    assert (rounded[1:] >= rounded[:-1]).all()
    assert_same(round_to(-x, name), (-rounded).numpy())
    assert_same(round_to(rounded, name), rounded.numpy())


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64]
)
def test_any_real_tensor_gives_fp32_and_is_left_alone(dtype):
    x = torch.tensor([[17, 19], [21, 1000]], dtype=dtype).T
    rounded = round_to(x, "e4m3")
    assert rounded.dtype == torch.float32
    assert rounded.tolist() == [[16, 20], [20, 448]]
    assert x.tolist() == [[17, 21], [19, 1000]]


def test_numbers_empty_tensors_and_parameters():
    assert round_to(0.3, "e4m3").item() == 0.3125
    assert round_to(torch.empty(0, 3), "e4m3").shape == (0, 3)
    assert not round_to(torch.ones(2, requires_grad=True), "e4m3").requires_grad


@pytest.mark.parametrize("name", ["fp8", "E4M3", None, torch.float16])
def test_an_unknown_format_lists_the_known_ones(name):
    with pytest.raises(SettingError, match="Choose one of: .*e4m3"):
        round_to(torch.ones(1), name)


@pytest.mark.parametrize("x", ["0.3", None, [[1], [2, 3]], torch.tensor([1j])])
def test_only_real_numbers_are_rounded(x):
    with pytest.raises(SettingError, match="Give a tensor of real numbers"):
        round_to(x, "e4m3")


@pytest.mark.parametrize("code", [-1, 256, 1.5])
def test_decode_refuses_what_is_no_code(code):
    with pytest.raises(SettingError, match="Give 0 to 255"):
        FORMATS["e4m3"].decode(code)


def test_encode_refuses_nan():
    with pytest.raises(SettingError, match="Give a number"):
        FORMATS["e4m3"].encode(math.nan)


@pytest.mark.parametrize("name", FORMATS)
def test_a_device_that_flushes_subnormals_rounds_as_any_other(name):
    x = torch.tensor([0.0, -0.0, 2.0**-125, 0.3, -17.0])
    expected = round_to(x, name), round_to(x, name, saturate=False)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        found = round_to(x, name), round_to(x, name, saturate=False)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

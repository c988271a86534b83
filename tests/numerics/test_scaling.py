"""Scales and the FP8 schemes, against models in plain Python, NumPy and ml_dtypes."""

import math
from collections import deque

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers.errors import SettingError
from helpers.numerics.formats import FORMATS
from helpers.numerics.scaling import DelayedScale, amax, quantize_fp8_blocks, scale_for
from helpers.numerics.schemes import fake_quantize

E4M3 = FORMATS["e4m3"]
ORACLES = {"e4m3": (ml_dtypes.float8_e4m3fn, 448), "e5m2": (ml_dtypes.float8_e5m2, 57344)}
SCHEMES = ["fp8-tensor", "fp8-block"]
formats = st.sampled_from(list(ORACLES))
ordinary = st.floats(2.0**-60, 2.0**60, width=32)
amaxes = ordinary | st.sampled_from([0.0, math.inf, math.nan])


def wide_ranging(*shape):
    normal, exponent = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    return normal * (3 * exponent).exp()


def one_scale(x, fmt, power_of_two=False):
    dtype, top = ORACLES[fmt]
    scale = np.float32(top) / np.abs(x).max()
    if power_of_two:
        scale = np.float32(2.0 ** math.floor(math.log2(scale)))
    return (x * scale).clip(-top, top).astype(dtype).astype(np.float32) / scale


def block_by_block(x, fmt, rows, columns, power_of_two=False):
    matrix = x.numpy().reshape(-1, x.shape[-1]).copy()
    for top in range(0, matrix.shape[0], rows):
        for left in range(0, matrix.shape[1], columns):
            block = matrix[top : top + rows, left : left + columns]
            block[:] = one_scale(block, fmt, power_of_two)
    return torch.from_numpy(matrix).view(x.shape)


def delayed_scales(seen, top, margin, length):
    scale, window = 1.0, deque(maxlen=length)
    for value in seen:
        if value != 0:
            window.append(value)
            largest = max((v for v in window if not math.isnan(v)), default=0)
            if 0 < largest < math.inf:
                scale = float(np.float32(top / 2**margin / largest))
        yield scale


def step(state, seen, fmt=E4M3, margin=0):
    state.history[0] = torch.tensor(seen)
    state.update(fmt, margin)
    return state.scale.tolist()


def test_amax_is_the_largest_magnitude():
    assert amax(torch.tensor([[1.0, -3.0], [2.0, 0.0]])) == 3
    assert amax(torch.empty(0, 4)) == 0
    assert amax(torch.tensor([1.0, math.nan])).isnan()


@given(ordinary, formats, st.integers(0, 8))
def test_scale_is_the_correctly_rounded_quotient(largest, fmt, margin):
    expected = np.float32(ORACLES[fmt][1] / 2**margin) / np.float32(largest)
    assert scale_for(torch.tensor(largest), FORMATS[fmt], margin).item() == expected


def test_a_zero_or_non_finite_amax_keeps_the_old_scale():
    largest = torch.tensor([0.0, math.inf, math.nan, 2.0])
    assert scale_for(largest, E4M3).tolist() == [1, 1, 1, 224]
    assert scale_for(largest, E4M3, old=torch.tensor([3.0, 4, 5, 6])).tolist() == [3, 4, 5, 224]


def test_a_tiny_amax_gives_a_finite_scale():
    assert scale_for(torch.tensor(1e-37), E4M3) == torch.finfo(torch.float32).max


@given(st.lists(amaxes, max_size=25), formats, st.integers(0, 4), st.integers(1, 6))
def test_delayed_scale_follows_the_plain_model(seen, fmt, margin, length):
    state = DelayedScale(torch.ones(()), torch.zeros(length))
    ours = [step(state, value, FORMATS[fmt], margin) for value in seen]
    assert ours == list(delayed_scales(seen, ORACLES[fmt][1], margin, length))


@given(st.lists(st.tuples(amaxes, amaxes, amaxes), min_size=1, max_size=12))
def test_scales_side_by_side_are_independent(seen):
    state = DelayedScale(torch.ones(3), torch.zeros(4, 3))
    ours = np.array([step(state, values) for values in seen]).T.tolist()
    assert ours == [list(delayed_scales(column, 448, 0, 4)) for column in zip(*seen, strict=True)]


def test_a_spike_is_remembered_for_the_length_of_the_history():
    state = DelayedScale(torch.ones(()), torch.zeros(3))
    assert [step(state, value) for value in (1, 448, 1, 2, 1)] == [448, 1, 1, 1, 224]
    assert state.history.tolist() == [0, 2, 1]


def test_a_step_of_zeros_changes_nothing():
    state = DelayedScale(torch.tensor(7.0), torch.tensor([0.0, 4.0, 2.0]))
    assert step(state, 0.0) == 7
    assert state.history.tolist() == [0, 4, 2]


@pytest.mark.parametrize("fmt", ORACLES)
@pytest.mark.parametrize("shape", [(1,), (127,), (128,), (3, 129), (2, 3, 300), (4, 256)])
def test_both_schemes_equal_the_oracle(shape, fmt):
    x = wide_ranging(*shape)
    tensor, block = (fake_quantize(x, scheme, fmt=fmt) for scheme in SCHEMES)
    assert torch.equal(tensor, torch.from_numpy(one_scale(x.numpy(), fmt)))
    assert torch.equal(block, block_by_block(x, fmt, 1, 128))


@pytest.mark.parametrize("block", [(1, 128), (128, 1), (128, 128)])
def test_power_of_two_blocks_equal_the_oracle(block):
    x = wide_ranging(130, 200)
    ours = quantize_fp8_blocks(x, E4M3, block, power_of_two=True)
    assert torch.equal(ours, block_by_block(x, "e4m3", *block, power_of_two=True))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(), (0,), (0, 128), (3, 0), (2, 200)])
def test_zeros_and_empty_tensors_come_back_as_they_were(shape, scheme):
    assert torch.equal(fake_quantize(torch.zeros(shape), scheme), torch.zeros(shape))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_non_contiguous_input_is_read_in_order_and_left_alone(scheme):
    for x in wide_ranging(256, 6).T, wide_ranging(4, 512)[:, ::2], wide_ranging(128).expand(3, -1):
        before = x.clone(memory_format=torch.contiguous_format)
        assert torch.equal(fake_quantize(x, scheme), fake_quantize(before, scheme))
        assert torch.equal(x, before)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_result_is_fp32_without_a_gradient(dtype, scheme):
    result = fake_quantize(torch.tensor([7.0, -3.5], dtype=dtype, requires_grad=True), scheme)
    assert (result.tolist(), result.dtype) == ([7, -3.5], torch.float32)
    assert not result.requires_grad


def test_an_outlier_flushes_only_its_own_block():
    x = torch.ones(256)
    x[0] = 1e7
    assert fake_quantize(x, "fp8-tensor").count_nonzero() == 1
    assert fake_quantize(x, "fp8-block")[1:].tolist() == [0] * 127 + [1] * 128


@pytest.mark.parametrize("scheme", SCHEMES)
def test_nan_stays_where_it_was(scheme):
    assert fake_quantize([1.0, math.nan], scheme).isnan().tolist() == [False, True]


@given(st.lists(ordinary, min_size=1, max_size=200), st.sampled_from(SCHEMES), formats)
def test_the_error_is_at_most_half_a_step(values, scheme, fmt):
    x, grid = torch.tensor(values), FORMATS[fmt]
    step = torch.maximum(x * grid.epsilon, x.max() * grid.min_subnormal / grid.max)
    assert ((fake_quantize(x, scheme, fmt=fmt) - x).abs() <= 0.5001 * step).all()


@given(st.integers(-40, 40), st.sampled_from(SCHEMES))
def test_the_size_of_a_tensor_does_not_matter(power, scheme):
    x = wide_ranging(2, 130)
    assert torch.equal(fake_quantize(x * 2.0**power, scheme), fake_quantize(x, scheme) * 2.0**power)


def test_bad_input_names_the_remedy():
    with pytest.raises(SettingError, match="Choose one of: fp8-tensor, fp8-block"):
        fake_quantize(torch.ones(4), "fp8")
    with pytest.raises(SettingError, match="Choose one of: .*e5m2"):
        fake_quantize(torch.ones(4), "fp8-tensor", fmt="int8")
    with pytest.raises(SettingError, match="Give a tensor of real numbers"):
        fake_quantize("weights", "fp8-tensor")

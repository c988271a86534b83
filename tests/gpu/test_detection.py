"""The trials, and the two witnesses, on real FP8 hardware."""

import pytest
import torch

from benchmarks.experiments import kernels
from helpers.hardware import machine as hardware
from helpers.hardware import te_probe
from helpers.hardware.choice import choose

pytestmark = [pytest.mark.gpu, pytest.mark.te]


def test_the_trials_agree_with_what_te_claims_for_fp8():
    import transformer_engine.pytorch as te

    machine = hardware.detect()
    assert machine.has_te and machine.has_fp8 and machine.recipes["current"], machine
    assert machine.fused, machine
    if machine.capability == (9, 0):
        assert machine.recipes["block"].ok == te.is_fp8_block_scaling_available(), machine
    assert (choose().precision, choose().engine) == ("fp8", "te")


def test_a_recipe_beyond_the_gpu_fails_its_trial_and_spoils_nothing():
    if torch.cuda.get_device_capability() >= (10, 0):  # whatever FP8_COURSE_CAPABILITY says
        pytest.skip("this GPU is meant to run NVFP4")
    assert "10.0" in te_probe.trial("nvfp4").reason
    assert te_probe.trial("delayed")


def test_detection_leaves_no_trace():
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager as manager

    def tracked():
        return sum(map(len, manager.quantization_state.global_amax_buffer.values()))

    layers, cpu, gpu = tracked(), torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.no_grad():
        assert hardware.detect.__wrapped__().has_te_fp8
    assert tracked() == layers
    assert torch.equal(torch.get_rng_state(), cpu) and torch.equal(torch.cuda.get_rng_state(), gpu)


def test_only_fp8_kernels_leave_fp8s_error():
    result = kernels.measure()
    for case, seen in result.items():
        low, high = (0.03, 0.045) if case in ("FP8 matmul", "te.Linear, FP8 on") else (0.002, 0.004)
        assert low < seen["error"] < high, case
        assert seen["kernels"] and not seen["kernels"][0].startswith("aten::"), case
    assert result["FP8 matmul"]["kernels"] != result["BF16 matmul"]["kernels"]

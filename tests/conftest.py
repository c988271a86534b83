"""Settings for every test: no downloads, repeatable examples, GPU tests that skip themselves."""

import os

import pytest

os.environ["FP8_COURSE_OFFLINE"] = "1"
pytest.register_assert_rewrite("lean_checks", "llama_checks")

try:
    from hypothesis import settings
except ModuleNotFoundError:  # tests/gpu can run on a host that lacks it
    pass
else:
    settings.register_profile("course", derandomize=True, deadline=None, database=None)
    settings.load_profile("course")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "te: needs Transformer Engine with FP8")
    config.addinivalue_line("markers", "fused: needs FP8 tensor cores and Triton")


def pytest_runtest_setup(item):
    from helpers.hardware.machine import default_device, detect

    if item.get_closest_marker("gpu") and default_device() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("te") and not detect().has_te_fp8:
        pytest.skip(f"needs Transformer Engine with FP8: {detect().recipes['delayed'].reason}")
    if item.get_closest_marker("fused") and not detect().fused:
        pytest.skip(f"needs the fused engine: {detect().fused.reason}")

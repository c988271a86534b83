"""Settings for every test: no downloads, repeatable examples, GPU tests that skip themselves."""

import os

import pytest

os.environ["FP8_COURSE_OFFLINE"] = "1"
pytest.register_assert_rewrite(
    *(f"{name}_checks" for name in ("conversion", "engine", "lean", "llama", "trl", "update"))
)

try:
    from hypothesis import settings
except ModuleNotFoundError:  # tests/gpu can run on a host that lacks it
    pass
else:
    settings.register_profile("course", derandomize=True, deadline=None, database=None)
    settings.load_profile("course")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "bf16: needs BF16 tensor cores")
    config.addinivalue_line("markers", "hopper: knows the kernel names of an H100 or H200 only")
    config.addinivalue_line("markers", "te(recipe='delayed'): needs TE to run that recipe")
    config.addinivalue_line("markers", "fused: needs FP8 tensor cores and Triton")


def pytest_runtest_setup(item):
    from helpers.hardware.machine import default_device, detect

    if item.get_closest_marker("gpu") and default_device() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("bf16") and not detect().has_bf16:
        pytest.skip("needs BF16 tensor cores")
    if item.get_closest_marker("hopper") and detect().capability != (9, 0):
        pytest.skip("knows the kernel names of an H100 or H200 only")
    for recipe in (each for mark in item.iter_markers("te") for each in mark.args or ["delayed"]):
        if not (trial := detect().recipes[recipe]):
            pytest.skip(f"needs Transformer Engine's {recipe} recipe: {trial.reason}")
    if item.get_closest_marker("fused") and not detect().fused:
        pytest.skip(f"needs the fused engine: {detect().fused.reason}")

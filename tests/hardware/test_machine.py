"""Detection, the report, and the diagnosis of each kind of broken Transformer Engine."""

import argparse
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from helpers import lesson
from helpers.commands import doctor
from helpers.errors import SettingError, UnavailableError
from helpers.hardware import machine as hardware
from helpers.hardware import te_probe
from helpers.hardware.choice import choose
from helpers.hardware.te_probe import Install, Trial

detect_afresh = hardware.detect.__wrapped__
load_te = te_probe.load


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    monkeypatch.delenv("FP8_COURSE_DEVICE", raising=False)
    monkeypatch.delenv("FP8_COURSE_CAPABILITY", raising=False)


@pytest.fixture
def fake_te(tmp_path, monkeypatch):
    """Put a transformer_engine package with the given source first on the path, on the CPU."""

    def install(top="", pytorch="autocast = object()"):
        (tmp_path / "transformer_engine").mkdir()
        (tmp_path / "transformer_engine/__init__.py").write_text(top)
        (tmp_path / "transformer_engine/pytorch.py").write_text(pytorch)
        monkeypatch.syspath_prepend(tmp_path)

    names = ("transformer_engine", "transformer_engine.pytorch")
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setenv("FP8_COURSE_DEVICE", "cpu")
    yield install
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def fake_h100(monkeypatch):
    """A GPU whose trials all pass, and draw random numbers. Returns the names that were tried."""
    tried = []

    def trial(name="fused"):
        tried.append(name)
        torch.randn(1, requires_grad=True).sum().backward()
        return Trial(True)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(hardware, "memory_gib", lambda device: 79.2)
    monkeypatch.setattr(hardware, "_try_fused", trial)
    monkeypatch.setattr(te_probe, "load", lambda: Install("working"))
    monkeypatch.setattr(te_probe, "trial", trial)
    return tried


def test_the_cpu_can_be_forced(monkeypatch):
    monkeypatch.setenv("FP8_COURSE_DEVICE", "cpu")
    machine = detect_afresh()
    assert (machine.device, machine.capability) == ("cpu", None)
    assert not (machine.has_te or machine.has_te_fp8 or machine.has_fp8 or machine.fused)
    assert list(machine.recipes) == ["bf16", "delayed", "current", "block", "mxfp8", "nvfp4"]
    assert "FP8_COURSE_DEVICE" in repr(machine)
    assert "CPU" in machine.name


def test_only_recipes_that_the_gpu_could_run_are_tried(fake_h100):
    machine = detect_afresh()
    assert sorted(fake_h100) == ["bf16", "block", "current", "delayed", "fused"]
    assert machine.has_te and machine.has_te_fp8 and machine.has_fp8
    assert "10.0" in machine.recipes["nvfp4"].reason
    assert machine.cudnn_version == "9.19.0"


def test_detection_leaves_the_random_state_alone_and_works_without_gradients(fake_h100):
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert detect_afresh().has_te
    assert torch.equal(torch.get_rng_state(), before)


def test_a_gpu_can_take_a_lower_rung_and_the_report_says_so(fake_h100, monkeypatch):
    monkeypatch.setenv("FP8_COURSE_CAPABILITY", "7.5")
    machine = detect_afresh()
    assert (machine.capability, fake_h100) == ((7, 5), [])
    report = " ".join(doctor.report(machine).split())
    assert "really has 9.0" in report
    assert "fp16 on the torch engine" in report


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("FP8_COURSE_CAPABILITY", "10.0", UnavailableError),
        ("FP8_COURSE_CAPABILITY", "75", SettingError),
        ("FP8_COURSE_DEVICE", "gpu", SettingError),
        ("FP8_COURSE_DEVICE", "mps", UnavailableError),
    ],
)
def test_a_bad_override_is_refused(fake_h100, monkeypatch, name, value, error):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setenv(name, value)
    with pytest.raises(error, match=name):
        detect_afresh()


@pytest.mark.parametrize(("capability", "device"), [((7, 0), "cpu"), ((7, 5), "cuda")])
def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over(
    fake_h100, monkeypatch, capsys, capability, device
):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(lesson, "detect", detect_afresh)
    assert lesson.start().device == device
    assert ("a build for an older CUDA" in capsys.readouterr().out) == (device == "cpu")


@pytest.mark.parametrize(
    ("capability", "offered"), [(None, False), ((7, 5), False), ((8, 0), True)]
)
def test_te_is_offered_only_where_it_can_run(monkeypatch, capsys, capability, offered):
    monkeypatch.setattr(lesson, "detect", lambda: hardware.Machine("cuda", "A GPU", capability))
    lesson.start()
    assert ("install-te" in capsys.readouterr().out) == offered


def test_a_fused_trial_that_cannot_compile_says_what_to_install(monkeypatch):
    def trial():
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setattr(hardware.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setitem(sys.modules, "helpers.engines.native_linear", SimpleNamespace(trial=trial))
    outcome = hardware._try_fused()
    assert not outcome and "python3-dev" in outcome.reason


def test_an_amd_gpu_gets_no_compute_capability(fake_h100, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert (detect_afresh().capability, fake_h100) == (None, [])


def test_rocm_is_recognised_and_told_nothing_about_nvidias_hardware(fake_h100, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 4))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx942"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct MI300X")
    monkeypatch.setattr(lesson, "detect", detect_afresh)
    machine = lesson.start()
    assert (machine.device, machine.rocm_version, fake_h100) == ("cuda", "7.2.0", [])
    choices = [choose(name, machine=machine) for name in ("auto", "bf16", "fp16", "fp8", "nvfp4")]
    assert [choice.engine for choice in choices] == 3 * ["torch"] + 2 * ["emulated"]
    said = [capsys.readouterr().out, doctor.report(machine), *map(str, choices)]
    assert "AMD GPU under ROCm" in said[0] and "7.2.0" in said[1]
    said += [str(choose("fp8", machine=machine, target=target)) for target in ("linear", "llama")]
    for engine in ("te", "fused"):
        with pytest.raises(UnavailableError, match="NVIDIA GPUs only.*emulated") as caught:
            choose("fp8", engine, machine=machine)
        said.append(str(caught.value))
    text = " ".join(" ".join(said).split()).lower()
    for false in ("capability", "tensor cores", "cudnn", "install-te", "slow"):
        assert false not in text


@pytest.mark.parametrize(
    ("release", "works"),
    [
        ("2.9.0", False),
        ("2.15.0+42b84005", False),
        ("2.16.0.dev0+1a2b3c4", False),
        ("2.16.0+4220403", True),
        ("2.100.1", True),
    ],
)
def test_a_te_that_is_too_old_is_named_and_never_used(
    fake_te, fake_h100, monkeypatch, capsys, release, works
):
    fake_te(top=f"__version__ = {release!r}")
    monkeypatch.delenv("FP8_COURSE_DEVICE")
    monkeypatch.setattr(te_probe, "load", load_te)
    monkeypatch.setattr(lesson, "detect", detect_afresh)
    monkeypatch.setattr(doctor, "detect", detect_afresh)
    machine = lesson.start()
    assert (machine.has_te, machine.has_te_fp8) == (works, works)  # what the notebooks ask
    assert choose(machine=machine).engine == ("te" if works else "fused")
    start = capsys.readouterr().out
    assert doctor.main(argparse.Namespace()) == (0 if works else 1)
    for text in (start, " ".join(capsys.readouterr().out.split())):
        assert (f"2.16 or newer, and this is {release}" in text) != works
        assert ("install-te" in text) != works


def test_environment_does_not_import_te(fake_te):
    fake_te()
    environment = hardware.environment()
    assert "transformer_engine" not in sys.modules
    assert environment["torch"] == torch.__version__
    assert all(isinstance(value, str) for value in environment.values())
    assert " ".join(environment) == (
        "device capability python torch cuda cudnn transformer_engine triton torchao"
    )


def test_a_noisy_but_working_te_prints_no_warning(fake_te):
    fake_te(top="import warnings; warnings.warn('noise')")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert detect_afresh().te.status == "working"
    assert not caught


def test_absent_is_told_from_broken(fake_te, monkeypatch):
    monkeypatch.setattr(te_probe.importlib.util, "find_spec", lambda name: None)
    assert te_probe.load().status == "absent"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "raise RuntimeError('Found empty `transformer-engine` meta package installed.')",
            "empty meta package",
        ),
        (
            "raise OSError('/a/b/libtransformer_engine.so: undefined symbol: "
            "cublasLtGroupedMatrixLayoutInit_internal, version libcublasLt.so.13')",
            "newer cuBLAS",
        ),
        (
            "raise ImportError('x.so: undefined symbol: _ZN3c104cuda9SetDeviceEi')",
            "another version",
        ),
        ("raise OSError('libcublas.so.12: cannot open shared object file')", "CUDA major"),
        ("raise OSError('libcuda.so.1: cannot open shared object file')", "driver"),
        ("raise RuntimeError('cudnn shared object not found.')", "CUDA library"),
        ("import subprocess; raise subprocess.CalledProcessError(1, 'ldconfig')", "CUDA library"),
        ("next(iter([]))", "compiled libraries"),
        ("raise FileNotFoundError('Could not find shared object file for')", "compiled libraries"),
        ("assert False, 'Transformer Engine package version mismatch.'", "one release"),
        ("raise RuntimeError('Transformer Engine requires cuDNN 9.12.0 or later')", "too old"),
        (
            "raise OSError('/a/b/libcudnn_heuristic.so.9: undefined symbol: "
            "_ZTVN5cudnn7backend14OperationGraphE, version libcudnn_graph.so.9')",
            "cuDNN was mixed",
        ),
        ("raise RuntimeError('curand shared object not found.')", "needs cuRAND"),
        ("import a_missing_dependency", "Python package"),
        ("fp8_autocast = None", "no te.autocast"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_each_broken_install_gets_its_cause_and_a_fix(fake_te, monkeypatch, capsys, source, cause):
    fake_te(pytorch=source)
    monkeypatch.setattr(doctor, "detect", detect_afresh)
    assert doctor.main(argparse.Namespace()) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert cause in report
    assert f"Fix {te_probe.load().fix}" in report
    assert "/a/b" not in report


def test_a_trial_fails_on_a_wrong_result_not_only_on_an_error():
    exact = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    assert te_probe.judge([exact.to(torch.float8_e5m2)], [exact])
    for wrong in (torch.zeros_like(exact), exact * torch.nan, exact.T):
        assert "wrong" in te_probe.judge([exact, wrong], [exact, exact]).reason


def test_a_trial_that_raises_is_a_failed_trial(fake_te):
    fake_te(pytorch="raise RuntimeError('no kernel image is available')")
    trial = te_probe.trial("nvfp4")
    assert not trial
    assert "no kernel image" in trial.reason

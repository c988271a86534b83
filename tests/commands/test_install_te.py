"""`python -m helpers install-te`, with pip replaced by a recorder."""

import argparse
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

from helpers.commands import install_te
from helpers.errors import SettingError, UnavailableError

check_core_loads = install_te._check_core_loads


def command(*words):
    parser = argparse.ArgumentParser()
    install_te.add_arguments(parser)
    return install_te.main(parser.parse_args(words))


@pytest.fixture
def steps(monkeypatch):
    """A Linux machine with an A100, a compiler and no TE. Returns each pip command, as run."""
    seen = []

    def pip(step, *arguments, env=None):
        seen.append((" ".join(map(str, arguments)), env))
        if arguments[0] == "download":
            folder = arguments[arguments.index("--dest") + 1]
            folder.mkdir()
            (folder / "transformer_engine_cu.whl").touch()

    monkeypatch.setattr(install_te.sys, "platform", "linux")
    monkeypatch.setattr(install_te.machine, "compute_capability", lambda device: (8, 0))
    monkeypatch.setattr(install_te.machine, "package_version", lambda name: None)
    monkeypatch.setattr(install_te, "check_prerequisites", lambda: (13, 0))
    monkeypatch.setattr(install_te, "compile_jobs", lambda: 2)
    monkeypatch.setattr(install_te, "_check_core_loads", lambda wheel, folder: None)
    monkeypatch.setattr(install_te, "import_problem", lambda: None)
    monkeypatch.setattr(install_te, "_pip", pip)
    return seen


@pytest.mark.parametrize("capability", [None, (7, 5)])
def test_without_a_suitable_gpu_only_force_installs(steps, monkeypatch, capsys, capability):
    monkeypatch.setattr(install_te.machine, "compute_capability", lambda device: capability)
    assert (command(), steps) == (0, [])
    assert "--force" in capsys.readouterr().out
    assert command("--force") == 0
    assert steps


@pytest.mark.parametrize(
    ("cuda", "headers"), [((12, 8), "-cu12>=12,<12.9"), ((13, 0), "crt>=13,<13.1")]
)
def test_packages_follow_torchs_cuda_and_torch_stays(steps, monkeypatch, capsys, cuda, headers):
    monkeypatch.setattr(install_te, "check_prerequisites", lambda: cuda)
    assert command() == 0
    lines = [line for line, _ in steps]
    assert f"transformer-engine-cu{cuda[0]}=={install_te.pinned_release()}" in lines[0]
    assert any(headers in line for line in lines)
    assert all(
        "--no-deps" in line or "torch==" in line for line in lines if line.startswith("inst")
    )
    build, env = next(step for step in steps if step[0].startswith("wheel"))
    assert "--no-build-isolation" in build and "--no-cache-dir" in build
    assert env["NVTE_WITH_NCCL_EP"] == "0"
    assert "minutes" in capsys.readouterr().out


def test_a_working_install_is_kept_unless_another_release_is_named(steps, monkeypatch):
    monkeypatch.setattr(install_te.machine, "package_version", lambda name: "2.19.0")
    assert (command(), steps) == (0, [])
    assert command("--release", "2.18.0") == 0
    assert "transformer-engine==2.18.0" in steps[0][0]


def test_a_failed_compile_removes_nothing(steps, monkeypatch, capsys):
    def fail(headers, jobs):
        raise UnavailableError("The compiler failed.")

    monkeypatch.setattr(install_te, "build_environment", fail)
    assert command() == 1
    assert not any(line.startswith("uninstall") for line, _ in steps)
    assert "course still runs" in capsys.readouterr().err


def test_an_install_that_does_not_load_is_a_failure(steps, monkeypatch, capsys):
    monkeypatch.setattr(install_te, "import_problem", lambda: "a library is missing")
    assert command() == 1
    assert "a library is missing" in capsys.readouterr().err


def test_a_bad_release_is_refused():
    with pytest.raises(SettingError, match="not a release"):
        command("--release", "latest")
    with pytest.raises(SettingError, match="2.16 or newer"):
        command("--release", "2.9.0")


def test_curand_is_added_and_the_kernels_are_checked_before_the_compile(steps, monkeypatch):
    def refuse(wheels, folder):
        raise UnavailableError("The kernels do not load.")

    monkeypatch.setattr(install_te, "_check_core_loads", refuse)
    assert command() == 1
    assert [line.split()[0] for line, _ in steps] == ["download", "install"]
    assert "nvidia-curand" in steps[1][0].split()


@pytest.mark.parametrize(
    ("source", "refusal"),
    [
        ("def check_cudnn_version(found): assert found == 91002", None),
        ("raise OSError('libcuda.so.1: cannot open shared object file')", None),
        ("def check_cudnn_version(found): raise RuntimeError('requires cuDNN')", "requires cuDNN"),
        ("raise RuntimeError('curand shared object not found.')", "curand"),
        ("raise OSError('undefined symbol: cublasLt')", "cublasLt"),
    ],
)
def test_the_check_runs_the_loader_of_the_downloaded_release(
    tmp_path, monkeypatch, source, refusal
):
    def run_here(step, flag, program, folder, env):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [flag, str(folder)])
            patch.setattr(sys, "path", list(sys.path))
            exec(program, {})

    with zipfile.ZipFile(tmp_path / "transformer_engine.whl", "w") as wheel:
        wheel.writestr("transformer_engine/common/__init__.py", source)
    monkeypatch.setattr(install_te, "_run", run_here)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    failure = None
    try:
        check_core_loads(tmp_path, tmp_path / "unpacked")
    except (SystemExit, RuntimeError) as error:
        failure = error.args[0] or None
    assert refusal in failure if refusal else failure is None


def test_an_image_can_be_built_without_a_driver(steps, monkeypatch, capsys):
    problem = "OSError: libcuda.so.1: cannot open shared object file"
    monkeypatch.setattr(install_te, "import_problem", lambda: problem)
    assert command("--force") == 0
    assert "not possible to check" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("platform", "cuda", "remedy"),
    [("win32", "13.0", "WSL"), ("linux", None, "CUDA 12 or 13"), ("linux", "13.0", "g[+][+]")],
)
def test_a_missing_prerequisite_is_named_at_once(monkeypatch, platform, cuda, remedy):
    monkeypatch.setattr(install_te.sys, "platform", platform)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UnavailableError, match=remedy):
        install_te.check_prerequisites()


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("common.h:9:10: fatal error: cudnn.h: No such file or directory", "CPLUS_INCLUDE_PATH"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1"),
        ("ERROR: No matching distribution found for transformer-engine==9.9.9", "network"),
        ("libtransformer_engine.so: undefined symbol: cublasLtGrouped", "--release"),
        ("OSError: libcudnn_adv.so.9: undefined symbol: _ZTVN5cudnn7backendE", "LD_LIBRARY_PATH"),
        ("RuntimeError: Transformer Engine requires cuDNN 9.12.0 or later", "newer cuDNN"),
        ("RuntimeError: curand shared object not found.", "CUDA library"),
        ("something new", "docs/installing-te.md"),
    ],
)
def test_a_failed_step_quotes_the_error_gives_a_fix_and_keeps_its_log(
    monkeypatch, tmp_path, line, fix
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(UnavailableError) as caught:
        install_te._run("A step", "-c", f"print('noise\\n' * 50); raise SystemExit({line!r})")
    (log,) = Path(tmp_path).iterdir()
    assert all(part in str(caught.value) for part in (line, fix, str(log)))
    assert log.read_text().count("noise") == 50


def test_a_full_disk_names_the_remedy(monkeypatch, capsys):
    def fail(release):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(install_te, "install", fail)
    monkeypatch.setattr(install_te, "import_problem", lambda: "absent")
    assert install_te.main(argparse.Namespace(release=None, force=True)) == 1
    assert "Free 3 GB" in capsys.readouterr().err

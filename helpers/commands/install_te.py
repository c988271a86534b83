"""Install Transformer Engine (TE) beside the torch that is already here.

TE is three packages of one release: Python code, a core library of kernels for one CUDA major
version, and a binding to PyTorch that has to be compiled against the installed torch.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path

import torch
from packaging.version import Version

from helpers.errors import SettingError, UnavailableError
from helpers.hardware import machine
from helpers.hardware.capabilities import BF16_CAPABILITY, dotted, too_old
from helpers.hardware.te_probe import LEAST_RELEASE

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = [f"transformer-engine{part}" for part in ("", "-torch", "-cu12", "-cu13")]
# The binding includes crt/ and nv/ headers. A CUDA toolkit has them; torch's wheels do not.
HEADERS = {
    12: ["nvidia-cuda-nvcc-cu12", "nvidia-cuda-cccl-cu12"],
    13: ["nvidia-cuda-crt", "nvidia-cuda-cccl"],
}
# TE loads cuRAND when it is imported, and torch 2.16 does not bring it.
CURAND = {12: "nvidia-curand-cu12", 13: "nvidia-curand"}
GIB_PER_COMPILER = 3
NO_DRIVER = "libcuda.so.1: cannot open"  # as it must be while a container image is built

# Runs the part of TE that finds CUDA's libraries and loads the kernels. It needs no binding.
_LOAD_CORE = f"""
import runpy, sys, sysconfig, torch
from helpers.hardware.cudnn import load_torchs_cudnn
load_torchs_cudnn()
cudnn = torch.backends.cudnn.version()
sys.path[:] = sys.argv[1], sysconfig.get_path("stdlib")  # hide any TE that is installed
try:
    te = runpy.run_path(sys.argv[1] + "/transformer_engine/common/__init__.py")
except OSError as error:
    sys.exit(0 if {NO_DRIVER!r} in str(error) else f"OSError: {{error}}")
te.get("check_cudnn_version", id)(cudnn)  # older releases have no such check
"""

# A pattern in a failed step's output, and the fix. The first match wins.
_FIXES = [
    (r"No space left", "Free 3 GB, in this environment's disk and in TMPDIR's."),
    (r"Killed signal|out of memory", "The compiler ran out of memory: set MAX_JOBS=1."),
    (r"No module named pip", "Add pip to this environment: python -m ensurepip."),
    (
        r"requires cuDNN",
        "Install a torch that brings a newer cuDNN, such as its build for CUDA 12.8 or 13.",
    ),
    (
        r"libcudnn.*undefined symbol|undefined symbol: \S*cudnn|cuDNN version incompatibility",
        "Two versions of cuDNN were mixed. Take the system's off LD_LIBRARY_PATH and LD_PRELOAD.",
    ),
    (
        r"shared object not found|cannot open shared object",
        "A CUDA library is missing. Use torch from pip, or add its folder to LD_LIBRARY_PATH.",
    ),
    (
        r"undefined symbol",
        "This release needs newer CUDA libraries than this torch brings. "
        "Name an older one with --release, or leave that out to get the one that was tested.",
    ),
    (
        r"fatal error: \S+: No such file",
        "A header is missing. Use torch from pip, whose wheels bring CUDA's, cuDNN's and NCCL's, "
        "or add the header's folder to CPLUS_INCLUDE_PATH.",
    ),
    (
        r"requires CUDA 12",
        "An old nvcc was found. Take it off PATH, or point CUDA_HOME at a CUDA 12 or 13 toolkit.",
    ),
    (
        r"No matching distribution|Connection|ProxyError",
        "pip could not fetch a package. Check the network, and that the release exists.",
    ),
    (
        r"ninja: build stopped",
        "This release does not compile here. Try a newer g++, or another release with --release.",
    ),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="install even without a suitable GPU")
    parser.add_argument("--release", help="a TE release, in place of the one the course pins")


def main(args: argparse.Namespace) -> int:
    release = args.release or pinned_release()
    if not re.fullmatch(r"\d+\.\d+\.\d+(\.post\d+)?", release):
        raise SettingError(f"{release!r} is not a release. Write it as {pinned_release()}.")
    if Version(release) < Version(LEAST_RELEASE):
        raise SettingError(f"The course needs release {LEAST_RELEASE} or newer. Drop --release.")
    capability = machine.compute_capability(machine.default_device())
    usable = sys.platform == "linux" and not too_old(capability, BF16_CAPABILITY)
    if not (usable or args.force):
        print(
            "Transformer Engine was not installed: it needs Linux and an NVIDIA GPU of compute "
            f"capability {dotted(BF16_CAPABILITY)} or more.\nThe course runs without it. "
            "To install it anyway, say for a container image, add --force."
        )
        return 0
    installed = machine.package_version("transformer-engine")
    if installed and args.release in (None, installed) and import_problem() is None:
        print(f"Transformer Engine {installed} is already installed, and it loads.")
        return 0
    try:
        install(release)
    except (UnavailableError, OSError) as error:  # a full disk can refuse even a step's log
        why = explain(f"OSError: {error}") if isinstance(error, OSError) else error
        print(f"\n{why}\nThe course still runs without Transformer Engine.", file=sys.stderr)
        return 1
    print(f"Transformer Engine {release} is installed. `python -m helpers doctor` tries it.")
    return 0


def pinned_release() -> str:
    """The release in the `te` extra, from the checkout or else from the installed course."""
    project = ROOT / "pyproject.toml"
    if (ROOT / "notebooks").is_dir():  # other packages leave a pyproject.toml in site-packages
        lines = tomllib.loads(project.read_text("utf-8"))["project"]["optional-dependencies"]["te"]
    else:
        lines = metadata.requires("fp8-course") or []
    return re.findall(r"transformer.engine\[pytorch\]==([\w.]+)", " ".join(lines))[0]


def install(release: str) -> None:
    """Fetch and compile everything first, so that a failure leaves any existing TE in place."""
    major, minor = check_prerequisites()
    jobs = os.environ.get("MAX_JOBS") or str(compile_jobs())
    # Naming the installed torch stops pip from replacing it to satisfy something else.
    same_torch = f"torch=={metadata.version('torch')}"
    print(
        f"Installing Transformer Engine {release} for torch {torch.__version__}, "
        f"CUDA {major}.{minor}.\nIts PyTorch binding has to be compiled: expect about 15 minutes "
        "on two cores, and less on more.",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="install-te-") as folder:
        wheels, headers = Path(folder, "wheels"), Path(folder, "headers")
        code = f"transformer-engine=={release}"
        core = f"transformer-engine-cu{major}=={release}"
        _pip("Downloading the kernels", "download", "--no-deps", "--dest", wheels, code, core)
        tools = ["setuptools>=70.1", "wheel", "ninja", CURAND[major]]
        _pip("Installing build tools and cuRAND", "install", same_torch, *tools)
        _check_core_loads(wheels, Path(folder, "unpacked"))
        _pip(
            "Downloading CUDA headers",
            *("install", "--no-deps", "--target", headers),
            *(f"{name}>={major},<{major}.{minor + 1}" for name in HEADERS[major]),
        )
        _pip(
            f"Compiling the binding, {jobs} files at a time",
            # pip's cache would hand back a binding that was compiled for another torch.
            *("wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", wheels),
            f"transformer-engine-torch=={release}",
            env=build_environment(headers, jobs),
        )
        _pip("Removing any earlier install", "uninstall", "--yes", *PACKAGES)
        _pip("Installing", "install", same_torch, *sorted(wheels.glob("*.whl")))
    problem = import_problem()
    if problem and NO_DRIVER in problem:
        print("There is no NVIDIA driver here, so it was not possible to check that it loads.")
    elif problem:
        raise UnavailableError(f"Transformer Engine was installed, but {problem}")


def check_prerequisites() -> tuple[int, int]:
    """Refuse at once what would otherwise fail minutes in. Returns torch's CUDA version."""
    if sys.platform != "linux":
        raise UnavailableError("Transformer Engine runs only on Linux. On Windows, use WSL 2.")
    major, minor = map(int, (torch.version.cuda or "0.0").split(".")[:2])
    if major not in HEADERS:
        raise UnavailableError(
            f"Transformer Engine needs a torch built for CUDA 12 or 13, and {torch.__version__} "
            "is not. Install such a build first."
        )
    if not shutil.which((os.environ.get("CXX") or "c++").split()[0]):
        raise UnavailableError("No C++ compiler was found. Install one: apt install g++.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UnavailableError("Python.h was not found. Install it: apt install python3-dev.")
    return major, minor


def compile_jobs() -> int:
    """One compiler per core, as far as the memory goes."""
    gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2**30
    return max(1, min(os.cpu_count() or 1, gib // GIB_PER_COMPILER, 16))


def build_environment(headers: Path, jobs: str) -> dict[str, str]:
    """The variables under which TE's build finds its headers without a CUDA toolkit."""
    includes = [*sorted(headers.glob("nvidia/*/include")), *headers.glob("nvidia/*/include/cccl")]
    from_pip = any(machine.package_version(f"nvidia-cuda-runtime{end}") for end in ("", "-cu12"))
    return {
        "MAX_JOBS": jobs,
        "PATH": _prepend("PATH", sysconfig.get_path("scripts")),  # ninja, in an unactivated venv
        "CPLUS_INCLUDE_PATH": _prepend("CPLUS_INCLUDE_PATH", *includes),
        # cudnn.h and nccl.h from the very wheels that torch runs on, if it came with them.
        "NVTE_BUILD_USE_NVIDIA_WHEELS": str(int(from_pip)),
        "NVTE_PYTORCH_FORCE_BUILD": "TRUE",  # do not guess at a prebuilt binding
        "NVTE_WITH_NCCL_EP": "0",  # multi-GPU expert parallelism needs a newer NCCL than torch's
    }


def _prepend(name: str, *paths: object) -> str:
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))


def import_problem() -> str | None:
    """Why TE does not load, or None. A fresh process: a failed import cannot be undone."""
    script = "from helpers.hardware.te_probe import load; print('problem:', load().reason)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False
    )
    if result.returncode:
        return f"importing it crashed Python (exit status {result.returncode})."
    return result.stdout.rpartition("problem:")[2].strip() or None


def _check_core_loads(wheels: Path, folder: Path) -> None:
    """Load the kernels beside torch's CUDA libraries: seconds now, or a wasted compile."""
    for wheel in wheels.glob("*.whl"):
        shutil.unpack_archive(wheel, folder, "zip")
    step = "Checking the kernels against torch's CUDA libraries"
    _run(step, "-c", _LOAD_CORE, folder, env={"PYTHONPATH": _prepend("PYTHONPATH", ROOT)})


def _pip(step: str, *arguments: object, env: dict[str, str] | None = None) -> None:
    _run(step, "-m", "pip", *arguments, env=env)


def _run(step: str, *arguments: object, env: dict[str, str] | None = None) -> None:
    """Run Python quietly, with a dot each half minute. On failure, keep the log and explain."""
    print(f"  {step} ...", end="", flush=True)
    start = time.monotonic()
    descriptor, name = tempfile.mkstemp(prefix="install-te-", suffix=".log")
    command = [sys.executable, *map(str, arguments)]
    with (
        open(descriptor, "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {})) as process,
    ):
        while process.returncode is None:
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                print(".", end="", flush=True)
    print(" failed" if process.returncode else f" {time.monotonic() - start:.0f} s", flush=True)
    if process.returncode:
        output = Path(name).read_text("utf-8", errors="replace")
        raise UnavailableError(f"{step} failed.\n{explain(output)}\nThe full log is in {name}.")
    os.remove(name)


def explain(output: str) -> str:
    """The lines of a failed step's output that matter, then the fix."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"(fatal |: )error: |^ERROR|^\w+Error", line)]
    fixes = (fix for pattern, fix in _FIXES if re.search(pattern, output))
    fix = next(fixes, "See docs/installing-te.md.")
    return "\n".join([*(f"    {line[-240:]}" for line in errors[:3] or lines[-3:]), fix])

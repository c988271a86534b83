"""What this machine can run, established by trying it."""

import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import textwrap
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

import torch

from helpers.engines.trials import Trial
from helpers.errors import SettingError, UnavailableError, one_of
from helpers.hardware import te_probe
from helpers.hardware.capabilities import BF16_CAPABILITY, FP8_CAPABILITY, dotted, too_old
from helpers.hardware.te_probe import ABSENT, TRIALS, Install
from helpers.randomness import private_random_state

NOT_TRIED = Trial(False, "not tried")

_TRIAL_TITLES = {
    "bf16": "TE layers in BF16",
    "delayed": "TE FP8, delayed scaling",
    "current": "TE FP8, current scaling",
    "block": "TE FP8, block scaling",
    "mxfp8": "TE MXFP8",
    "nvfp4": "TE NVFP4",
}


@dataclass(frozen=True, repr=False)
class Machine:
    """A device, its software, and the outcome of a trial of each low-precision kernel."""

    device: str  # "cuda", "mps" or "cpu"
    name: str
    capability: tuple[int, int] | None = None  # NVIDIA GPUs only
    memory_gib: float | None = None
    torch_version: str | None = None
    cuda_version: str | None = None
    cudnn_version: str | None = None
    te_version: str | None = None
    te: Install = ABSENT
    recipes: Mapping[str, Trial] = field(
        default_factory=lambda: dict.fromkeys(TRIALS, NOT_TRIED), hash=False
    )
    fused: Trial = NOT_TRIED
    notes: tuple[str, ...] = ()
    rocm_version: str | None = None  # AMD GPUs only, which PyTorch also calls "cuda"

    def at_least(self, capability: tuple[int, int]) -> bool:
        """Is this an NVIDIA GPU of that compute capability or a later one?"""
        return self.capability is not None and self.capability >= capability

    def lacks(self, capability: tuple[int, int]) -> str:
        """Why the kernels for that compute capability cannot run here, or an empty string."""
        if self.rocm_version:
            return "the course runs these kernels on NVIDIA GPUs only"
        return too_old(self.capability, capability)

    @property
    def has_te(self) -> bool:
        """Transformer Engine's layers run in BF16."""
        return bool(self.recipes.get("bf16"))

    @property
    def has_te_fp8(self) -> bool:
        """Transformer Engine's layers run in FP8 with delayed scaling."""
        return bool(self.recipes.get("delayed"))

    @property
    def has_bf16(self) -> bool:
        """This is an NVIDIA GPU with BF16 tensor cores."""
        return self.at_least(BF16_CAPABILITY)

    @property
    def has_fp8(self) -> bool:
        """This is an NVIDIA GPU with FP8 tensor cores, whatever software is installed."""
        return self.at_least(FP8_CAPABILITY)

    def __repr__(self) -> str:
        memory = f", {self.memory_gib:.0f} GiB" if self.memory_gib else ""
        cores = "has FP8 tensor cores" if self.has_fp8 else "no FP8 tensor cores"
        rows = [
            ("Device", f"{self.name} ({self.device}{memory})"),
            ("Compute capability", f"{dotted(self.capability)} ({cores})"),
            ("PyTorch", self.torch_version or "unknown"),
            ("CUDA, cuDNN", f"{self.cuda_version or 'none'}, {self.cudnn_version or 'none'}"),
            ("Transformer Engine (TE)", ", ".join(filter(None, [self.te_version, self.te.status]))),
        ]
        if self.rocm_version:  # compute capability, CUDA and cuDNN are all NVIDIA's
            rows[1:4] = [rows[2], ("ROCm (HIP)", self.rocm_version)]
        if self.te.status in ("broken", "too old"):
            rows += [("  Cause", self.te.reason), ("  Fix", self.te.fix)]
        elif self.te.status == "absent" and self.has_bf16:
            rows += [("  Fix", self.te.fix)]
        trials = [(_TRIAL_TITLES.get(name, name), trial) for name, trial in self.recipes.items()]
        for title, trial in [*trials, ("PyTorch FP8 with Triton", self.fused)]:
            rows.append((title, "yes: the trial passed" if trial else f"no: {trial.reason}"))
        rows += [("Note", note) for note in self.notes]
        return "\n".join(report_line(title, text) for title, text in rows)


def report_line(title: str, text: str) -> str:
    """One row of the report, wrapped under its own column."""
    return textwrap.fill(
        text,
        96,
        initial_indent=f"{title:<25}",
        subsequent_indent=" " * 25,
        break_long_words=False,
        break_on_hyphens=False,
    )


@functools.cache
def detect() -> Machine:
    """Describe this machine: what it can run, and why not the rest. Cached after the first call.

    FP8_COURSE_DEVICE=cpu ignores the GPU. FP8_COURSE_CAPABILITY=7.5 treats it as an older one.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # whatever matters ends up in the report
        device = default_device()
        capability = compute_capability(device)
        # The trials need gradients and draw random numbers, whatever the caller was doing.
        with private_random_state(device), torch.inference_mode(False), torch.enable_grad():
            machine = Machine(
                device=device,
                name=device_name(device),
                capability=capability,
                memory_gib=memory_gib(torch.device(device)),
                torch_version=str(torch.__version__),
                cuda_version=torch.version.cuda,
                cudnn_version=_cudnn_version(),
                rocm_version=torch.version.hip if device == "cuda" else None,
                te_version=package_version("transformer_engine"),
                te=te_probe.load(),
                notes=_notes(device, capability),
            )
            why = machine.lacks(FP8_CAPABILITY)
            fused = Trial(False, why) if why else _try_fused()
            recipes = {name: _try_recipe(name, machine) for name in TRIALS}
            return replace(machine, fused=fused, recipes=recipes)


def default_device() -> str:
    """The best device that PyTorch sees, or the one that FP8_COURSE_DEVICE names."""
    asked = os.environ.get("FP8_COURSE_DEVICE")
    cuda = asked != "cpu" and torch.cuda.is_available() and not _older_than_this_torch()
    present = {"cuda": cuda, "mps": torch.backends.mps.is_available()}
    available = [name for name, found in present.items() if found] + ["cpu"]
    if not asked:
        return available[0]
    one_of("FP8_COURSE_DEVICE", asked, ("cuda", "mps", "cpu"))
    if asked not in available:
        raise UnavailableError(
            f"FP8_COURSE_DEVICE={asked}, but PyTorch can use no such device. "
            f"Unset it, or set it to {' or '.join(available)}."
        )
    return asked


def _older_than_this_torch() -> bool:
    """PyTorch lists a GPU that it has no kernels for: a V100, say, under a CUDA 13 build."""
    built_for = [int(n) for n in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    return bool(built_for) and torch.cuda.get_device_capability() < divmod(min(built_for), 10)


def compute_capability(device: str) -> tuple[int, int] | None:
    """An NVIDIA GPU's generation, lowered to FP8_COURSE_CAPABILITY if that is set."""
    # AMD's GPUs also answer to "cuda", with numbers that mean something else.
    real = torch.cuda.get_device_capability() if device == "cuda" and torch.version.cuda else None
    asked = os.environ.get("FP8_COURSE_CAPABILITY")
    if not asked:
        return real
    match = re.fullmatch(r"(\d+)\.(\d)", asked)
    if match is None:
        raise SettingError(f"FP8_COURSE_CAPABILITY={asked!r} is not a capability. Write it as 7.5.")
    lowered = (int(match[1]), int(match[2]))
    if real is None or lowered > real:
        raise UnavailableError(
            f"FP8_COURSE_CAPABILITY={asked} can only lower an NVIDIA GPU's compute capability, "
            f"and this device's is {dotted(real)}. Unset it."
        )
    return lowered


def device_name(device: str | torch.device) -> str:
    """The name to put on a table or a plot."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple silicon GPU"
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = re.sub(r"\((R|TM)\)| Processor| @.*", "", model[1]) if model else platform.machine()
    return " ".join(name.split()) + ("" if "CPU" in name else " CPU")


def environment() -> dict[str, str]:
    """The device and the versions, to store beside a result. Imports no TE and runs no trial."""
    device = default_device()
    packages = ("transformer_engine", "triton", "torchao")
    return {
        "device": device_name(device),
        "capability": dotted(compute_capability(device)),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "none",
        "cudnn": _cudnn_version() or "none",
        **{name: package_version(name) or "none" for name in packages},
    }


def package_version(name: str) -> str | None:
    """An installed package's version, read without importing it."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _cudnn_version() -> str | None:
    try:
        number = torch.backends.cudnn.version() if torch.version.cuda else None
    except RuntimeError:  # torch refuses a cuDNN older than the one it was built with
        return "incompatible"
    return dotted((number // 10000, number // 100 % 100, number % 100)) if number else None


def memory_gib(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device.index).total_memory / 2**30
    if hasattr(os, "sysconf"):  # not on Windows; Apple's GPU shares the CPU's memory
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return None


def _try_recipe(name: str, machine: Machine) -> Trial:
    if why := machine.lacks(TRIALS[name][0]):
        return Trial(False, why)
    if machine.te.status != "working":
        return Trial(False, f"Transformer Engine is {machine.te.status}")
    return te_probe.trial(name)


def _try_fused() -> Trial:
    """The fused engine needs PyTorch's FP8 matmul, and Triton, which compiles a C launcher."""
    if importlib.util.find_spec("triton") is None:
        return Trial(False, "Triton is not installed (it comes with torch's Linux CUDA builds)")
    try:
        from helpers.engines.native_linear import trial

        return trial()
    except Exception as error:
        why = f"the trial failed ({te_probe.summarize(error)})"
        if isinstance(error, subprocess.CalledProcessError) or "C compiler" in str(error):
            why = "Triton cannot compile its launcher: apt install gcc python3-dev"
        return Trial(False, why)


def _notes(device: str, capability: tuple[int, int] | None) -> tuple[str, ...]:
    notes = []
    if os.environ.get("FP8_COURSE_DEVICE"):
        notes.append(f"FP8_COURSE_DEVICE chose the {device} device.")
    elif device == "cpu" and torch.cuda.is_available():
        notes.append(
            "This build of torch has no kernels for a GPU of compute capability "
            f"{dotted(torch.cuda.get_device_capability())}, so the CPU is used. "
            "To use the GPU, install a build for an older CUDA."
        )
    elif device == "cpu" and shutil.which("nvidia-smi"):
        notes.append(
            "An NVIDIA driver is installed, but PyTorch sees no GPU. If nvidia-smi lists one, "
            "install a CUDA build of torch that this driver supports, and check "
            "CUDA_VISIBLE_DEVICES."
        )
    if device == "cuda" and torch.version.hip:
        notes.append(
            "This is an AMD GPU under ROCm, on which the course has not been tried. It runs FP32, "
            "BF16 and FP16 in plain PyTorch, and emulates FP8 even if the GPU has FP8 hardware."
        )
    if os.environ.get("FP8_COURSE_CAPABILITY"):
        notes.append(
            f"FP8_COURSE_CAPABILITY treats this GPU as compute capability {dotted(capability)}; "
            f"it really has {dotted(torch.cuda.get_device_capability())}."
        )
    return tuple(notes)

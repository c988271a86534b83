"""Find out whether Transformer Engine (TE) is installed, whether it loads, and what it can run."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from packaging.version import Version

from helpers.engines.trials import Trial, judge
from helpers.hardware import capabilities

if TYPE_CHECKING:
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

INSTALL = "python -m helpers install-te"
# Before this release, a `te.autocast` object can be entered only once. A training loop may well
# enter one at every step.
LEAST_RELEASE = "2.16"

# Our name for each trial: the compute capability it needs, and TE's recipe class.
TRIALS: dict[str, tuple[tuple[int, int], str | None]] = {
    "bf16": (capabilities.BF16_CAPABILITY, None),
    "delayed": (capabilities.FP8_CAPABILITY, "DelayedScaling"),
    "current": (capabilities.FP8_CAPABILITY, "Float8CurrentScaling"),
    "block": (capabilities.BLOCK_SCALING_CAPABILITY, "Float8BlockScaling"),
    "mxfp8": (capabilities.FP4_CAPABILITY, "MXFP8BlockScaling"),
    "nvfp4": (capabilities.FP4_CAPABILITY, "NVFP4BlockScaling"),
}

# A pattern in "ErrorType: message", what it means, and the fix. The first match wins.
_FAULTS = [
    (
        r"empty `transformer-engine` meta package",
        "only the empty meta package is installed, without the kernels or the PyTorch binding",
        f"Run `{INSTALL}`, which installs all three parts.",
    ),
    (
        r"undefined symbol: cublas",
        "this release needs a newer cuBLAS than the one that was loaded",
        f"Run `{INSTALL}`, which picks a release that loads beside this torch.",
    ),
    (
        r"libcudnn.*undefined symbol|undefined symbol: \S*cudnn|cuDNN version incompatibility",
        "the system's cuDNN was mixed with the one that torch brings",
        "Restart Python, and import helpers before Transformer Engine or a library that uses it.",
    ),
    (
        r"undefined symbol: _Z",
        "its PyTorch binding was compiled for another version of torch",
        f"Run `{INSTALL}` to compile the binding again.",
    ),
    (
        r"version mismatch|Could not find (`transformer.engine`|TE core)",
        "its three packages do not come from one release",
        f"Run `{INSTALL}`, which replaces all three.",
    ),
    (
        r"Could not find shared object file|No module named 'transformer_engine|^StopIteration",
        "one of its compiled libraries is missing",
        f"Run `{INSTALL}`, which installs the kernels and compiles the binding.",
    ),
    (
        r"requires cuDNN",
        "the cuDNN that was loaded is too old",
        "Upgrade torch, which brings its own cuDNN, and take any older cuDNN off "
        f"LD_LIBRARY_PATH and CUDNN_HOME. Then run `{INSTALL}`.",
    ),
    (
        r"libcuda\.so",
        "the NVIDIA driver's library is missing",
        "Install the NVIDIA driver (in Docker, pass --gpus all), and check that nvidia-smi works.",
    ),
    (
        r"curand shared object not found",
        "it needs cuRAND, which this torch does not bring",
        f"Run `{INSTALL}`, which adds it.",
    ),
    (
        r"cannot open shared object file|shared object not found|^CalledProcessError",
        "it cannot find a CUDA library, often because it was built for another CUDA major version",
        f"Install a CUDA build of torch, which brings the libraries. Then run `{INSTALL}`.",
    ),
    (
        r"^ModuleNotFoundError",
        "a Python package that it needs is missing",
        f"Run `{INSTALL}`, which installs its dependencies too.",
    ),
    (
        r"has no attribute 'autocast'",
        f"this release has no te.autocast, and the course needs {LEAST_RELEASE} or newer",
        f"Run `{INSTALL}` to replace it.",
    ),
]


@dataclass(frozen=True)
class Install:
    """The state of the TE installation."""

    status: Literal["absent", "broken", "too old", "working"]
    reason: str = ""
    fix: str = ""


ABSENT = Install("absent", "Transformer Engine is not installed", f"Run `{INSTALL}`.")


def summarize(error: BaseException) -> str:
    """An exception on one line, without the folders that make loader errors unreadable."""
    message = re.sub(r"(?<![\w:/])/(?:[^\s/]+/)+", "", " ".join(str(error).split()))
    return f"{type(error).__name__}: {message}".removesuffix(": ")[:300]


def diagnose(error: BaseException) -> Install:
    """Turn the error that importing TE raised into its cause and its fix."""
    symptom = summarize(error)
    for pattern, cause, fix in _FAULTS:
        if re.search(pattern, symptom):
            return Install("broken", f"{cause} ({symptom})", fix)
    return Install("broken", f"it fails to import ({symptom})", f"Run `{INSTALL}` to replace it.")


def load() -> Install:
    """Import TE's PyTorch layers. The top-level package alone imports even when they cannot."""
    try:
        spec = importlib.util.find_spec("transformer_engine")
        if spec is None or spec.origin is None:  # no origin: a folder that an uninstall left behind
            return ABSENT
        _ = importlib.import_module("transformer_engine.pytorch").autocast
        release = getattr(sys.modules["transformer_engine"], "__version__", LEAST_RELEASE)
        if Version(release) < Version(LEAST_RELEASE):
            why = f"the course needs release {LEAST_RELEASE} or newer, and this is {release}"
            return Install("too old", why, f"Run `{INSTALL}`, or take a newer NVIDIA container.")
    except Exception as error:  # a broken install raises nearly anything but ImportError
        return diagnose(error)
    return Install("working")


def trial(name: str) -> Trial:
    """Run one te.Linear forward and backward under a recipe: TE's own flags can be wrong."""
    try:
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe as recipes

        recipe_class = TRIALS[name][1]
        recipe = getattr(recipes, recipe_class)() if recipe_class else None
        # Values near 1 survive delayed scaling's first step, whose scale is 1.
        generator = torch.Generator().manual_seed(0)
        x, weight, grad = torch.randn(3, 256, 256, generator=generator, device="cpu").float()
        with _scratch_state(te.quantization.FP8GlobalStateManager):
            layer = te.Linear(256, 256, bias=False, params_dtype=torch.bfloat16, device="cuda")
            with torch.no_grad():
                layer.weight.copy_(weight)
            inputs = x.to("cuda", torch.bfloat16).requires_grad_()
            with te.autocast(enabled=recipe is not None, recipe=recipe):
                y = layer(inputs)
            y.backward(grad.to(y))
        results = [y, inputs.grad, layer.weight.grad]
        return judge(results, [x @ weight.T, grad @ weight, grad.T @ x])
    except Exception as error:
        return Trial(False, f"the trial failed ({summarize(error)})")


@contextmanager
def _scratch_state(manager: "type[FP8GlobalStateManager]") -> Iterator[None]:
    """TE updates the scales of every delayed-scaling layer it ever saw; keep ours off that list."""
    state = manager.quantization_state
    manager.reset()
    try:
        yield
    finally:
        manager.quantization_state = state

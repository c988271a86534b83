"""Three ways to look at a computation: its kernels, what it saves for backward, and its time."""

import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from helpers.errors import at_least
from helpers.training.step import side_stream

# A kernel is of the first kind whose pattern its name matches. A kernel from torch.compile is named
# "triton" and then after every operator near it, though it runs no attention and no matmul.
KERNEL_KINDS = {
    "attention": "^(?!triton).*(sdpa|flash|fmha|attention|cudnn|dot_do_o|convert_dq)",
    "matmul": "^(?!triton).*(nvjet|gemm|cutlass|cublas)|^(linear|mm)$",
    "optimizer": "adam|multi_tensor(?!.*copy<)|lerp",
    "norm": r"\bln_|norm|gammabeta",
    "GELU": "gelu|swiglu|tanh|cast_transpose_fus",
    "FP8 cast, transpose": "cast_(t|fp8|stacked|on)|quantiz|transpose_|update_scales|^measure",
    "other": "",
}


def kind_of(kernel: str) -> str:
    return next(kind for kind, signs in KERNEL_KINDS.items() if re.search(signs, kernel.lower()))


def kernel_times(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Each GPU kernel that `work` launches, in order, with its microseconds.

    Where it launches none, as on a CPU, the top-level PyTorch operators stand in.
    """
    work()  # the first call also plans and compiles
    on_gpu = torch.cuda.is_initialized()
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    synchronize()
    with warnings.catch_warnings(action="ignore"), profile(activities=activities) as profiler:
        work()
        synchronize()
    events = sorted(profiler.events() or [], key=lambda event: event.time_range.start)
    found = [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    if not found:
        found = [e for e in events if is_operator(e) and not is_operator(e.cpu_parent)]
    return [(event.name, event.time_range.elapsed_us()) for event in found]


def is_operator(event: object) -> bool:
    return getattr(event, "name", "").startswith("aten::")


def kernels(work: Callable[[], object]) -> list[str]:
    """The names of the kernels that `work` launches, without plain copies and fills of memory."""
    return [name for name, _ in kernel_times(work) if not name.startswith(("Memcpy", "Memset"))]


@dataclass(frozen=True)
class Saved:
    shape: tuple[int, ...]
    dtype: torch.dtype
    bytes: int


def saved_tensors(forward: Callable[[], object], ignore: Iterable[Tensor] = ()) -> list[Saved]:
    """What `forward` keeps for the backward pass. Views of one buffer count once, at its full size.

    Pass the model's parameters as `ignore`: they are there anyway.
    """
    seen = {tensor.untyped_storage().data_ptr() for tensor in ignore}
    saved = []

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            saved.append(Saved(tuple(tensor.shape), tensor.dtype, storage.nbytes()))
        return tensor.detach()  # the tensor itself would tie it to its own graph for ever

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    return saved


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def time_ms(work: Callable[[], object], repeats: int = 20, graph: bool = False) -> float:
    """The median time of `work` after a warm-up, waiting for the GPU.

    With `graph`, it is replayed from a CUDA graph, which takes Python's launch time out.
    """
    if graph:
        work = captured(work).replay
    times = []
    for _ in range(3 + at_least("repeats", repeats, 1)):
        synchronize()
        started = time.perf_counter()
        work()
        synchronize()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times[3:])


def captured(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    synchronize()
    with torch.cuda.stream(side_stream()):
        for _ in range(3):
            work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side_stream()):
        work()
    return graph


def relative_error(value: Tensor, reference: Tensor) -> float:
    """The norm of the difference, over the norm of the reference."""
    value, reference = value.detach().cpu().double(), reference.detach().cpu().double()
    return ((value - reference).norm() / reference.norm()).item()

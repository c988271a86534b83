"""Measure one case, in a process of its own.

It prepares, prints READY, waits for a line on its input, measures, and prints its row as JSON.
"""

import functools
import gc
import json
import math
import statistics
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from helpers.analysis.measure import kernel_times, kind_of
from helpers.benchmark.cases import CASES, LLAMA_CASES, Case, LlamaSize
from helpers.benchmark.llama import LlamaStep
from helpers.data.batches import Batch
from helpers.errors import OutOfMemoryError, UnavailableError, explain_out_of_memory
from helpers.model.gpt import GPT, build_model
from helpers.sizes import VOCABULARY, Size
from helpers.training.optimizers import make_optimizer
from helpers.training.step import EAGER_STEPS, TrainStep, side_stream

READY, ROW = "@ready", "@row "
LR = 1e-4
ELEMENTWISE = "casts, norms, GELU"
KINDS = ("attention", "matmul", "optimizer", ELEMENTWISE, "other")


@dataclass(frozen=True)
class Job:
    size: Size | LlamaSize
    case: str
    repeats: int = 5
    steps: int = 3  # in each repeat
    cap_gib: float | None = None  # the most that PyTorch's allocator may reserve
    profile: bool = False


@functools.cache
def wait_for_turn() -> None:
    print(READY, flush=True)
    if not sys.stdin.readline():
        sys.exit("The benchmark was stopped.")


def compile_then_wait(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """torch.compile's own backend, pausing before the first run, in which it tunes its kernels."""
    from torch._inductor.compile_fx import compile_fx

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled = compile_fx(graph, inputs)
    wait_for_turn()
    return compiled


def make_model(size: Size, case: Case) -> GPT:
    precision = "bf16" if case.torchao else case.precision
    model = build_model(size, precision, case.engine, recipe=case.recipe)
    for index in range(size.layers):
        model.block(index).recompute = case.recompute
    if case.torchao:
        try:
            from torchao.float8 import convert_to_float8_training
        except ImportError as error:
            raise UnavailableError(f"{error}. Run: pip install torchao") from None
        convert_to_float8_training(model.blocks)
    return model


def rehearse(size: Size, case: Case, batch: Batch) -> None:
    """Compile Triton kernels and the 8-bit optimizer on one layer, while other cases prepare."""
    model = make_model(replace(size, layers=1), case)
    model.loss(*(part[:1] for part in batch)).backward()
    make_optimizer(model, case.optimizer, LR).step()


def random_tokens(vocabulary: int, batch: int, length: int) -> torch.Tensor:
    """Every step takes this one batch: only right gradients can memorize it."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (batch, length), generator=generator).cuda()


def prepare_gpt(size: Size, case: Case) -> tuple[TrainStep, Batch]:
    text = random_tokens(VOCABULARY, size.batch, size.context + 1)
    batch = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    if case.engine == "fused" or case.optimizer != "adamw":
        rehearse(size, case, batch)
    model = make_model(size, case)
    step = TrainStep(model, optimizer=case.optimizer, clip=None, graph=case.graph)
    torch.cuda.empty_cache()
    if case.compile:
        step.loss = torch.compile(
            model.loss, backend=compile_then_wait, fullgraph=True, dynamic=False
        )
    else:
        wait_for_turn()
    model.prime_scales(*batch)
    return step, batch


def prepare_llama(size: LlamaSize, case: Case) -> tuple[LlamaStep, Batch]:
    """A whole model needs the whole GPU, so one layer does the compiling while others prepare."""
    tokens, small = random_tokens(size.vocabulary, size.batch, size.context), 1024
    rehearsal = LlamaStep(replace(size, layers=1, vocabulary=small), case, compile_then_wait)
    rehearsal(tokens % small, tokens % small)
    del rehearsal
    gc.collect()
    torch.cuda.empty_cache()
    wait_for_turn()
    return LlamaStep(size, case, compile_then_wait), (tokens, tokens)


def measure(job: Job) -> dict[str, Any]:
    torch.cuda.set_stream(side_stream())  # one stream, and so one set of workspaces, in every case
    if job.cap_gib:
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        torch.cuda.set_per_process_memory_fraction(job.cap_gib * 2**30 / total)
    step: TrainStep | LlamaStep
    if isinstance(job.size, LlamaSize):
        step, batch = prepare_llama(job.size, case := LLAMA_CASES[job.case])
    else:
        step, batch = prepare_gpt(replace(job.size, dropout=0.0), case := CASES[job.case])
    torch.cuda.empty_cache()
    losses = []
    for done in range(EAGER_STEPS + 2):
        if done == EAGER_STEPS:  # tuning is over, and the next step is the one that is captured
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        step.set_lr(LR * (done + 1) / (EAGER_STEPS + 2))
        losses.append(step(*batch).item())
    times = []
    for _ in range(job.repeats):
        started = time.perf_counter()
        for _ in range(job.steps):
            loss = step(*batch)
        losses.append(loss.item())  # waits for the GPU
        times.append(1000 * (time.perf_counter() - started) / job.steps)
    if not all(map(math.isfinite, losses)):
        return {"status": "failed", "reason": "its loss is not finite"}
    row = {
        "status": "ok",
        "head": case.head,
        "step_ms": round(statistics.median(times), 3),
        "step_ms_min": round(min(times), 3),
        "step_ms_max": round(max(times), 3),
        "peak_mib": round(torch.cuda.max_memory_allocated() / 2**20, 1),
        "reserved_mib": round(torch.cuda.max_memory_reserved() / 2**20, 1),
        "first_loss": round(losses[0], 4),
        "loss": round(losses[-1], 4),
    }
    if job.profile:
        row["profile_ms"] = time_by_kind(kernel_times(lambda: step(*batch)))
    return row


def time_by_kind(kernels: list[tuple[str, float]]) -> dict[str, float]:
    """Casts, norms and activations count as one kind, since a fused kernel does several of them."""
    microseconds = dict.fromkeys(KINDS, 0)
    for name, duration in kernels:
        kind = kind_of(name)
        fused = kind not in KINDS or (kind == "other" and name.startswith("triton"))
        microseconds[ELEMENTWISE if fused else kind] += round(duration)
    return {kind: total / 1000 for kind, total in microseconds.items()}


def main(arguments: dict[str, Any]) -> None:
    shape = arguments.pop("size")
    job = Job((LlamaSize if "name" in shape else Size)(**shape), **arguments)
    try:
        with explain_out_of_memory("benchmarking", ""):
            row = measure(job)
    except OutOfMemoryError:
        row = {"status": "out of memory"}
    except UnavailableError as error:
        row = {"status": "unavailable", "reason": str(error)}
    print(ROW + json.dumps(row), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

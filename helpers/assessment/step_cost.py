"""The time and memory of a training step before and after `convert`: measured, or estimated."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from helpers import recorded
from helpers.analysis.measure import saved_tensors, time_ms
from helpers.analysis.memory import MIB
from helpers.assessment.layer_errors import Call
from helpers.benchmark import Row
from helpers.benchmark.cases import LLAMA_SIZES, TRAINER_SIZES
from helpers.conversion.selection import shape_of
from helpers.errors import UnavailableError

# Current scaling reads a tensor once more, for its amax: 6 bytes move per value, where the
# recorded casts, which know their scale, move 4.4.
AMAX_PASS = 6 / 4.4


@dataclass(frozen=True)
class Cost:
    """One step with BF16 autocast, without and with FP8."""

    bf16_ms: float
    fp8_ms: float
    bf16_mib: float
    fp8_mib: float
    tokens: int
    measured: bool
    source: str
    launch_bound: bool = False  # known only to an estimate
    baseline: str = "compiled BF16"

    @property
    def speedup(self) -> float:
        return self.bf16_ms / self.fp8_ms

    @property
    def memory_ratio(self) -> float:
        return self.fp8_mib / self.bf16_mib


@dataclass(frozen=True)
class Workload:
    """What an estimate needs to know of one step."""

    calls: tuple[Call, ...]
    activation_bytes: int  # saved for backward, were they in BF16
    state_bytes: int  # weights, gradients and AdamW's two moments

    @property
    def tokens(self) -> int:
        return max((call.rows for call in self.calls), default=0)  # an expert sees only some


def trace(model: nn.Module, layers: dict[str, nn.Module], loss: Callable[[], Tensor]) -> Workload:
    """Watch one forward and backward pass. A layer that runs during backward is checkpointed."""
    calls: list[Call] = []

    def see(
        name: str, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> None:
        x, (outputs, inputs) = (*args, *kwargs.values())[0], shape_of(layer)
        needs = x.requires_grad, any(weight.requires_grad for weight in layer.parameters())
        size = next(layer.parameters()).element_size()
        if x.numel() and inputs:
            calls.append(Call(name, x.numel() // inputs, inputs, outputs, *needs, size))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = layer.register_forward_pre_hook(partial(see, name), with_kwargs=True)
            hooks.enter_context(hook)
        losses: list[Tensor] = []
        saved = saved_tensors(lambda: losses.append(loss()), ignore=model.parameters())
        forward = len(calls)
        if losses[0].requires_grad:
            losses[0].backward()
    again = {call.name: replace(call, recomputed=True) for call in calls[forward:]}
    calls = [again.get(call.name, call) for call in calls[:forward]]
    activations = sum(s.bytes // 2 if s.dtype == torch.float32 else s.bytes for s in saved)
    state = sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters())
    return Workload(tuple(calls), activations, state)


def time_and_peak(step: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Milliseconds, and the most MiB allocated on the GPU."""
    with torch.cuda.device(device):
        step()
        torch.cuda.reset_peak_memory_stats()
        return time_ms(step, repeats=7), torch.cuda.max_memory_allocated() / MIB


def width_of(call: Call) -> float:
    """The width of the recorded layer, width x 4 width, that does as much work per value cast."""
    return 1.25 * call.inputs * call.outputs / (call.inputs + call.outputs)


def at_width(width: float, widths: Sequence[float], values: Sequence[float]) -> float:
    """Interpolate on logarithmic axes, and hold the end values beyond what was recorded."""
    return float(np.exp(np.interp(np.log(width), np.log(widths), np.log(values))))


def layer_ms(call: Call, rows: float, matmuls: recorded.Result) -> tuple[float, float]:
    """The GPU's time for one layer: in BF16, and in FP8 with its casts."""
    widths, width = [row["width"] for row in matmuls["rows"]], width_of(call)

    def scaled(key: str, work: Callable[[float, int, int], float]) -> float:
        rates = [
            row[key] / work(matmuls["tokens"], row["width"], 4 * row["width"])
            for row in matmuls["rows"]
        ]
        return call.share * at_width(width, widths, rates) * work(rows, call.inputs, call.outputs)

    bf16, fp8 = (scaled(key, lambda m, k, n: m * k * n) for key in ("bf16_ms", "fp8_ms"))
    return bf16, fp8 + AMAX_PASS * scaled("casts_ms", lambda m, k, n: m * (k + n) + k * n)


def benchmarked(case: str) -> list[Row]:
    """The recorded GPTs' steps in one case, narrowest first."""
    llamas = LLAMA_SIZES | TRAINER_SIZES
    rows = [row for row in recorded.load("benchmark")["rows"] if row.get("size") not in llamas]
    rows = [row for row in rows if row["case"] == case and row["status"] == "ok"]
    if not rows:
        raise UnavailableError(
            f"The recorded benchmark lacks {case}. On an FP8 GPU, run: python -m helpers bench"
        )
    return sorted(rows, key=lambda row: row["width"])


def time_outside_matmuls(width: float) -> float:
    """Attention, norms and the optimizer in a compiled GPT, for each millisecond of matmuls."""
    gpts = benchmarked("bf16-compiled")
    shares = [row["step_ms"] / row["profile_ms"]["matmul"] - 1 for row in gpts]
    return at_width(width, [row["width"] for row in gpts], shares)


def launch_ms(case: str) -> float:
    """Python's time per linear layer, from a GPT so narrow that the GPU waits for it."""
    narrowest = benchmarked(case)[0]
    return narrowest["step_ms"] / (4 * narrowest["layers"])


def peak_bytes(work: Workload, converted: Collection[str], grow: float) -> float:
    """The state, and what layers keep for backward: if checkpointed, one block's at a time.

    FP8 saves a byte for each input value that a weight's gradient needs, and so none in a frozen
    layer. It keeps two FP8 copies of each weight, where BF16 needs a copy only of an FP32 one.
    """
    alike = Counter(re.sub(r"\d+", "", call.name) for call in work.calls if call.recomputed)
    total = work.state_bytes + grow * work.activation_bytes
    saving = 0.0
    for call in work.calls:
        fp8 = call.name in converted
        share = 1 / max(alike.values()) if call.recomputed else 1
        copied = call.input_grad and (fp8 or call.weight_bytes == 4)
        total += share * 2 * copied * call.inputs * call.outputs
        total += share * 2 * call.recomputed * grow * call.rows * (call.inputs + call.outputs)
        saving += share * fp8 * call.weight_grad * grow * call.rows * call.inputs
    return total - min(saving, grow * work.activation_bytes / 2)


def estimate(
    work: Workload, converted: Collection[str], tokens: int | None = None, extra: float = 0.0
) -> Cost:
    """What the recorded GPU would make of this step, if it had `tokens` tokens.

    A step takes as long as the slower of two: the GPU's kernels, and Python launching them.
    A model that does more between its matmuls than a compiled GPT takes longer than this in both
    precisions, so the ratio is worth more than the milliseconds.
    `extra` is further GPU work in the FP8 step, as a share of the BF16 step's.
    """
    matmuls = recorded.load("break_even")
    grow = tokens / work.tokens if tokens else 1.0
    chosen = np.array([call.name in converted for call in work.calls], dtype=bool)
    bf16, fp8 = np.array([layer_ms(call, grow * call.rows, matmuls) for call in work.calls]).T

    width = float(np.median([width_of(call) for call in work.calls]))
    rest = bf16.sum() * time_outside_matmuls(width)
    whole = bf16.sum() + rest
    kernels = whole, fp8[chosen].sum() + bf16[~chosen].sum() + rest + extra * whole
    plain, te = launch_ms("bf16-eager"), launch_ms("fp8-te-eager")
    shares = np.array([call.share for call in work.calls])
    launches = plain * shares.sum(), te * shares[chosen].sum() + plain * shares[~chosen].sum()

    memory = [peak_bytes(work, layers, grow) / MIB for layers in ((), converted)]
    return Cost(
        float(max(kernels[0], launches[0])),
        float(max(kernels[1], launches[1])),
        memory[0],
        memory[1],
        tokens or work.tokens,
        measured=False,
        source=f"estimated from results {matmuls.label}",
        launch_bound=bool(launches[1] > kernels[1]),
    )

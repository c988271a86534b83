"""The cost of each way to train a model in FP8: timed on its own step, or estimated for an H100."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from helpers.analysis.memory import MIB
from helpers.assessment.forecasting import NO_TOWER, REACHED, Step
from helpers.assessment.layer_errors import Call
from helpers.assessment.model_copy import ModelCopy
from helpers.assessment.step_cost import (
    Cost,
    Workload,
    at_width,
    benchmarked,
    estimate,
    time_and_peak,
    width_of,
)
from helpers.benchmark.llama import need
from helpers.conversion.converter import convert
from helpers.conversion.decoder import ChunkedLoss, chunk_loss
from helpers.conversion.report import LittleFusedWarning, Report
from helpers.conversion.roles import is_adapter
from helpers.errors import CourseError
from helpers.families import is_inside, towers
from helpers.serving.costs import GPUS
from helpers.serving.shapes import Shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel

LINEARS, FUSED, TORCHAO = "fp8-linears", "fp8-fused", "fp8-torchao"
CONTEXT = 2048  # an estimate takes a step to be made of sequences this long
# Fitted to the speedups in the recorded `conversion` experiment: the share by which an eager step
# is longer than a compiled one, and Python's time for a converted layer in each of the two.
NOT_COMPILING, EAGER_MS, GRAPH_BREAK_MS = 0.45, 1.4, 2.9
GPT_TOKENS = 8192  # the recorded GPTs say nothing of steps much smaller than theirs


def way_of(report: Report) -> str:
    return FUSED if report.fused else LINEARS


def dither_ms(call: Call) -> float:
    """Hashing a weight reads it. Dividing it, and any gradient, by the factors reads and writes."""
    moved = (3 + 2 * call.weight_grad) * call.weight_bytes * call.inputs * call.outputs
    return moved / (REACHED["memory"] * GPUS["H100"].tb_per_s * 1e9)


def drop_in(work: Workload, converted: list[str], tokens: int) -> Cost:
    """Drop-in layers against compiled BF16. They break torch.compile's graph, at a price.

    Either the step is not compiled, or Python pays for each break. In neither case is it smaller.
    """
    dithering = sum(dither_ms(call) for call in work.calls if call.name in converted)
    ways = []
    for extra, layer_ms in (NOT_COMPILING, EAGER_MS), (0.0, GRAPH_BREAK_MS):
        step = estimate(work, converted, tokens, extra)
        ms, python_ms = step.fp8_ms + dithering, layer_ms * len(converted)
        waits = step.launch_bound or python_ms > ms
        ways.append(replace(step, fp8_ms=max(ms, python_ms), launch_bound=waits))
    cost = min(ways, key=lambda way: way.fp8_ms)
    return replace(cost, fp8_mib=max(cost.fp8_mib, cost.bf16_mib))


def estimated(copy: ModelCopy, report: Report, work: Workload, tokens: int) -> dict[str, Cost]:
    """A language model from transformers has `forecast`'s ways. Any other is taken for a GPT."""
    costs = {way_of(report): (ours := drop_in(work, report.converted, tokens))}
    if step := step_of(copy, report, work, tokens):
        rows, card = step.table(), GPUS["H100"]
        for way in {FUSED, TORCHAO} & set(rows.index):
            bf16_ms, ms = rows["ms"][["bf16", way]]
            bf16_mib, mib = 1024 * rows["gib"][["bf16", way]]
            waits = step.milliseconds(way, card)["waiting for Python"] > 0
            source = "estimated from H100 measurements" + NO_TOWER * step.shape.tower
            costs[way] = Cost(bf16_ms, ms, bf16_mib, mib, tokens, False, source, waits)
    elif tokens >= GPT_TOKENS and all(call.weight_grad for call in work.calls):
        with suppress(CourseError):  # a reader's own recording may lack the case
            gpts = benchmarked(TORCHAO)
            width = float(np.median([width_of(call) for call in work.calls]))
            at = partial(at_width, width, [row["width"] for row in gpts])
            ms = ours.bf16_ms / at([row["speedup"] for row in gpts])
            mib = ours.bf16_mib * at([1 + row["memory_change"] for row in gpts])
            source = "estimated from a recorded GPT of this width"
            costs[TORCHAO] = Cost(ours.bf16_ms, ms, ours.bf16_mib, mib, tokens, False, source)
    return dict(sorted(costs.items()))


def step_of(copy: ModelCopy, report: Report, work: Workload, tokens: int) -> Step | None:
    """The traced step in `forecast`'s terms, if it knows the model."""
    modules = copy.original.modules()
    found = [module for module in modules if hasattr(type(module), "get_input_embeddings")]
    if not found:
        return None
    model: PreTrainedModel = found[0]
    try:
        shape = Shape.of(model)
    except CourseError:
        return None
    with warnings.catch_warnings(action="ignore", category=LittleFusedWarning):
        if not (report.fused or convert(copy.model, fuse=True, masters=False)[1].fused):
            shape = replace(shape, fusable=False)  # as with DoRA
    if not hasattr(model, "lm_head"):  # a classifier, say
        shape = replace(shape, vocabulary=0)
    own = [c for c in work.calls if re.search(r"\.\d+\.", c.name) and not is_adapter(c.name)]
    beside = towers(copy.model)
    own = [call for call in own if not is_inside(call.name, beside)]
    if shape.expert_weights or not own:
        return None
    sizes = [call.inputs * call.outputs for call in own]
    return Step(
        *(shape, tokens, min(tokens, CONTEXT), own[0].weight_bytes),
        trained=float(np.average([call.weight_grad for call in own], weights=sizes)),
        reached=float(np.average([c.weight_grad or c.input_grad for c in own], weights=sizes)),
        tables_train=model.get_input_embeddings().weight.requires_grad,
        adapter_weights=sum(c.inputs * c.outputs for c in work.calls if is_adapter(c.name)),
        checkpointing=any(call.recomputed for call in own),
        store_frozen=bool(copy.fusion.get("store_frozen")),
        fp8_head_grads=copy.fusion.get("keep_head") is not True,
    )


def blocks_of(module: nn.Module, listed: bool = False) -> list[nn.Module]:
    """The modules in a model's lists, as its transformer blocks are."""
    is_list = isinstance(module, nn.ModuleList)
    if listed and not is_list and not isinstance(module, nn.ModuleDict):
        return [module]
    return [block for child in module.children() for block in blocks_of(child, listed or is_list)]


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """Compile each block, which is quick, or else the whole. It empties torch.compile's cache."""
    torch.compiler.reset()  # or earlier models would count towards its limit of recompilations
    blocks = blocks_of(model) or [model]
    try:
        for module in blocks:
            module.compile()
        yield
    finally:
        for module in blocks:
            module._compiled_call_impl = None
        torch.compiler.reset()


def use_torchao(model: nn.Module, names: list[str]) -> None:
    float8 = need("torchao.float8", "torchao")
    config = float8.Float8LinearConfig(pad_inner_dim=True)
    float8.convert_to_float8_training(
        model, module_filter_fn=lambda _, name: name in names, config=config
    )


def measured(copy: ModelCopy, report: Report, batch: object, tokens: int) -> dict[str, Cost]:
    """Time the reader's own step. If FP8's loss runs in chunks, so does every other's."""

    def timed() -> tuple[float, float]:
        ms, mib = time_and_peak(partial(copy.stepper(), batch), copy.device)
        return ms, mib - copy.others_bytes / MIB

    def timed_with(
        change: Callable[[nn.Module], object], compile: bool = True
    ) -> tuple[float, float]:
        copy.renew()
        for name in chunked:
            chunk_loss(copy.model.get_submodule(name), report.engine)
        change(copy.model)
        with compiled(copy.model) if compile else nullcontext():
            return timed()

    copy.reset(report.recipe, report.left, report.engine)
    chunked = [name for name, m in copy.model.named_modules() if isinstance(m, ChunkedLoss)]
    ours = {way_of(report): timed()}
    baseline, (bf16_ms, bf16_mib) = "eager BF16", timed_with(lambda _: None, compile=False)
    try:
        baseline, (bf16_ms, bf16_mib) = "compiled BF16", timed_with(lambda _: None)
        if not report.fused:  # compiling speeds up what lies between the linear layers
            copy.reset(report.recipe, report.left, report.engine)
            with compiled(copy.model):
                ours[LINEARS] = min(ours[LINEARS], timed())
        names = [name for name in report.converted if not name.endswith("lm_head")]
        if any(type(copy.model.get_submodule(name)).__name__.endswith("Linear") for name in names):
            ours[TORCHAO] = timed_with(partial(use_torchao, names=names))
    except (RuntimeError, AssertionError) as error:
        why = f"{type(error).__name__}: {str(error).strip()[:200]}"
        warnings.warn(f"Not every compiled step could be timed ({why}).", stacklevel=1)
    source = f"measured on {report.choice.device_name}"
    return {
        way: Cost(bf16_ms, ms, bf16_mib, mib, tokens, True, source, baseline=baseline)
        for way, (ms, mib) in ours.items()
    }

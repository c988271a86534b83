"""With a short batch, replay each fused layer's forward and backward pass from CUDA graphs.

Otherwise the GPU would wait for Python. A graph has fixed shapes, so `bucket` rounds the batch's
sizes up. It also has fixed addresses, so it is captured on a stand-in, which serves every layer:

    before a replay   the layer's inputs, and its weights in FP8, are written into the stand-in
    after a replay    its results, and what it saved for backward, are copied out

So between two calls the graphs hold nothing that matters, and they need only one layer's memory.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from helpers.engines.fp8_tensors import DTYPES, Fp8
from helpers.llama.attention import is_regular
from helpers.llama.decoding_graphs import REPLAYS
from helpers.llama.graphs import can_capture, pool_of
from helpers.llama.layer import Grads, Parts, start_backward
from helpers.llama.projection import Projection

MOST_TOKENS = 4096  # with more, the copies cost more than Python does
MOST_WORK = 2**39  # likewise, in tokens times a layer's weights
LARGE = 2**24  # bytes. From here, `copy_` beats `_foreach_copy_` by more than a launch costs
Run = Callable[..., Tensor]  # a layer's parts, the sequences' starts, x, other inputs -> its output


def has_graphs(engine: str, x: Tensor) -> bool:
    return engine != "emulated" and can_capture(x)


def is_short(tokens: int, layer_weights: int) -> bool:
    return tokens <= MOST_TOKENS and tokens * layer_weights <= MOST_WORK


def bucket(lengths: list[int]) -> tuple[int, list[int], int]:
    """How many tokens of filler come first, the lengths with those, and a bound on any length."""
    if is_regular(lengths):
        return 0, lengths, max(lengths)
    filler = -sum(lengths) % (128 if sum(lengths) <= 1024 else 256)
    count, longest = (1 << (n - 1).bit_length() for n in (len(lengths), max(*lengths, 1024)))
    return filler, [filler, *lengths, *[0] * (count - len(lengths))], longest


def place_of(x: Tensor) -> Tensor:
    """A tensor at the same address, which does not keep the memory from the next graph."""
    size = -(-x.untyped_storage().nbytes() // 16) * 16  # the allocator rounds up further still
    address = x.untyped_storage().data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(address, x.device, size)
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """The small tensors share one launch for each dtype."""
    groups: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.nbytes >= LARGE:
            target.copy_(source)
        else:
            groups.setdefault(target.dtype, []).append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def small_tensors(parts: Parts) -> list[Tensor]:
    """All of a layer's tensors but its projections' weights."""
    found = parts.early_norms + parts.late_norms
    for each in parts.projections:
        found += each.parameters[len(each.weights) :]
        found += [seed for stack in each.adapters for seed in stack.seeds]
    return found


class StandIn(Projection):
    """Its weight arrives in FP8, and the matmul of the weight's gradient is left to the caller."""

    def __init__(self, real: Projection, small: Iterator[Tensor], like: Tensor) -> None:
        vars(self).update(vars(real), weights=[], adapters=[*map(copy.copy, real.adapters)])
        self.biases = [(next(small), outputs) for _, outputs in real.biases]
        self.parameters = [bias for bias, _ in self.biases]
        for stack in self.adapters:
            stack.parameters = [next(small) for _ in stack.parameters]
            self.parameters += stack.parameters
        for stack in self.adapters:
            stack.seeds = [next(small) for _ in stack.seeds]
        self.scales = like.new_empty((self.shape[0], 1), dtype=torch.float32)
        self.codes = [like.new_empty(self.shape, dtype=DTYPES["e4m3"])]  # until they are spent
        self.operands: Sequence[Fp8] = ()

    def weight(self, out: Fp8 | None = None) -> Fp8:
        return Fp8(self.codes.pop(), self.scales)

    def transposed(self, scales: Tensor, out: Tensor | None = None) -> Tensor:
        return self.codes.pop()

    def weight_grads(self, grad: Fp8, x: Fp8) -> Sequence[Tensor]:
        self.operands = grad, x
        return []


class Step:
    """The two graphs for one shape of batch, and the places that they read and write.

    The `inputs` are the sequences' starts, x, any other inputs, and then the `small_tensors`. The
    stand-in runs twice: once as usual, to compile its kernels, and once to be captured.
    """

    forward: Any
    backward: Any

    def __init__(self, parts: Parts, run: Run, inputs: list[Tensor]) -> None:
        self.pool = pool_of(device := inputs[1].device)
        self.pool.most_tokens = max(self.pool.most_tokens, inputs[1].shape[1])
        with (
            _disable_current_modes(),  # such as selective checkpointing's
            torch.autocast(device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
        ):
            for phase, fresh in (nullcontext, Tensor.clone), (self.pool.capture, torch.empty_like):
                with phase() as self.forward:
                    traced = self.trace_forward(parts, run, [fresh(x.detach()) for x in inputs])
                with phase() as self.backward:
                    self.trace_backward(*traced)
                    del traced

    def trace_forward(
        self, real: Parts, run: Run, own: list[Tensor]
    ) -> tuple[Parts, Tensor, list[Tensor]]:
        """Whatever the caller writes is allocated first, so that no kernel works in its place."""
        self.inputs, parts, tensors = [*map(place_of, own)], copy.copy(real), small_tensors(real)
        count, small = len(own) - len(tensors), iter(own[len(own) - len(tensors) :])
        self.learning = [1, *(at for at, x in enumerate(tensors, count) if x.requires_grad)]
        leaves = [own[at].requires_grad_() for at in self.learning]
        parts.early_norms = [next(small) for _ in real.early_norms]
        parts.late_norms = [next(small) for _ in real.late_norms]
        stand_ins = [StandIn(each, small, own[1]) for each in real.projections]
        parts.qkv, parts.output, parts.gate_up, parts.down = parts.projections = [*stand_ins]
        self.weights = [Fp8(place_of(each.codes[0]), place_of(each.scales)) for each in stand_ins]

        saved: list[Tensor] = []

        def pack(x: Tensor) -> Tensor:
            saved.append(x.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            out = run(parts, *own[:count])
        # The next layer's replay overwrites all that backward reads, so that must be copied out.
        unread = {x.data_ptr() for each in stand_ins for x in each.parameters}
        kept = [x for x in saved if x.data_ptr() not in unread and x.device == out.device]
        kept += [x for each in stand_ins for x in each.kept()]
        storages = {s.data_ptr(): s for x in kept if (s := place_of(x).untyped_storage()).nbytes()}
        self.kept = [out.new_empty(0, dtype=torch.int32).set_(s) for s in storages.values()]
        self.out, self.sizes = place_of(out), [*map(len, self.kept)]
        saved.clear()
        return parts, out, leaves

    def trace_backward(self, parts: Any, out: Tensor, leaves: list[Tensor]) -> None:
        for each in parts.projections:
            each.codes.append(out.new_empty(each.shape[::-1], dtype=DTYPES["e4m3"]))
        self.transposed = [(place_of(p.scales), place_of(p.codes[0])) for p in parts.projections]
        self.out_grad = place_of(out_grad := torch.empty_like(out))
        grads = [grad.contiguous() for grad in torch.autograd.grad(out, leaves, out_grad)]
        self.grads = [*map(place_of, grads)]
        self.operands = [
            [Fp8(*map(place_of, x)) for x in each.operands] for each in parts.projections
        ]


class Replay(torch.autograd.Function):
    """A step's inputs, and then the layer's weights -> the layer's output."""

    @staticmethod
    def forward(ctx: Any, step: Step, parts: Parts, *tensors: Tensor) -> Tensor:
        ctx.parts, count = (step, parts), len(step.inputs)
        out, kept = torch.empty_like(step.out), step.kept[0].new_empty(sum(step.sizes))
        with step.pool.turn():
            copy_each(step.inputs, tensors[:count])
            for projection, weight in zip(parts.projections, step.weights, strict=True):
                projection.weight(weight)
            step.forward.replay()
            copy_each([out, *kept.split_with_sizes(step.sizes)], [step.out, *step.kept])
        ctx.save_for_backward(kept, *tensors[count:])
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> Grads:
        (step, parts), (kept, *_) = start_backward(ctx)
        grads: list[Tensor | None] = [None] * len(step.inputs)
        with step.pool.turn():
            copy_each([step.out_grad, *step.kept], [out_grad, *kept.split_with_sizes(step.sizes)])
            for each, places in zip(parts.projections, step.transposed, strict=True):
                each.transposed(*places)
            step.backward.replay()
            for at, grad in zip(step.learning, step.grads, strict=True):
                grads[at] = torch.empty_like(grad)
            copy_each([grads[at] for at in step.learning], step.grads)
            for each, operands in zip(parts.projections, step.operands, strict=True):
                grads += each.weight_grads(*operands) if operands else [None] * len(each.weights)
        return None, None, *grads


class Steps(dict[object, Step]):
    """Of all the layers that are built alike. They last for as long as one of those needs them."""


SHARED: WeakValueDictionary[tuple[object, ...], Steps] = WeakValueDictionary()
USERS: WeakKeyDictionary[nn.Module, list[Steps]] = WeakKeyDictionary()  # a graph has no pickle


def drop_graphs(device: torch.device) -> None:
    """Give up their pool. They are captured again when they are needed."""
    REPLAYS.clear()
    for kind, steps in SHARED.items():
        if kind[0] == device:
            steps.clear()


def replayed(layer: nn.Module, parts: Parts, run: Run, key: object, inputs: list[Tensor]) -> Tensor:
    """`run(parts, *inputs)`. The `key` stands for whatever else `run` depends on."""
    small, x, used = small_tensors(parts), inputs[1], USERS.setdefault(layer, [])
    kind = x.device, parts.settings(), *((t.shape, t.dtype, t.requires_grad) for t in small)
    if (steps := SHARED.get(kind)) is None:
        steps = SHARED[kind] = Steps()
    if not any(steps is each for each in used):
        used[:] = *used[-3:], steps  # a layer may switch between a few adapters
    key = key, torch.are_deterministic_algorithms_enabled(), *((t.shape, t.dtype) for t in inputs)
    if key not in steps:
        if x.shape[1] > pool_of(x.device).most_tokens:  # or its small blocks would lie unused
            drop_graphs(x.device)
        steps[key] = Step(parts, run, inputs + small)
    weights = [weight for each in parts.projections for weight in each.weights]
    return Replay.apply(steps[key], parts, *inputs, *small, *weights)

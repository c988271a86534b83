"""While a model generates, replay the two halves of each fused layer from CUDA graphs.

A step of one token is all launches, and a fused layer's cost more than a plain one's.
"""

import functools
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from helpers.llama.graphs import can_capture, pool_of
from helpers.llama.layer import Parts

Half = Callable[..., Sequence[Tensor]]


def is_decoding(x: Tensor) -> bool:
    return x.shape[1] == 1 and not torch.is_grad_enabled() and can_capture(x)


class Graph:
    """A function of tensors, captured with inputs of its own."""

    def __init__(self, half: Half, inputs: Sequence[Tensor]) -> None:
        self.pool = pool_of(inputs[0].device)
        with torch.inference_mode(False), torch.no_grad():
            self.inputs = [x.clone() for x in inputs]
            half(*self.inputs)
            with self.pool.capture() as self.graph:
                self.outputs = half(*self.inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        with self.pool.turn():
            for own, x in zip(self.inputs, inputs, strict=True):
                own.copy_(x)
            self.graph.replay()
            return [x.clone() for x in self.outputs]  # the next graph may overwrite them


class Replays:
    """One layer's graphs. They hold for as long as its `state` stays the same."""

    def __init__(self, state: object) -> None:
        self.state = state
        self.graphs: dict[str, Graph] = {}

    def run(self, half: Half, *inputs: Tensor) -> Sequence[Tensor]:
        if half.__name__ not in self.graphs:
            self.graphs[half.__name__] = Graph(half, inputs)
        return self.graphs[half.__name__](*inputs)


REPLAYS: WeakKeyDictionary[nn.Module, Replays] = WeakKeyDictionary()  # a graph cannot be pickled


def replayed(layer: nn.Module, parts: Parts, inputs: list[Tensor]) -> Sequence[Half]:
    """The layer's halves. They are captured once the same state has come twice in a row."""
    halves, tensors = (parts.before, parts.after), parts.early_norms + parts.late_norms
    for each in parts.projections:
        tensors += [*each.parameters, each.scales] if each.stored else each.parameters
        if any(stack.seeds for stack in each.adapters):  # they are new in each call
            return halves
    places = [(t.data_ptr(), t.shape, t.dtype, t.stride(), t.requires_grad) for t in tensors]
    state = parts.settings(), places, [(each.shape, each.dtype) for each in inputs]
    if (replays := REPLAYS.get(layer)) and replays.state == state:
        return [functools.partial(replays.run, half) for half in halves]
    REPLAYS[layer] = Replays(state)
    return halves

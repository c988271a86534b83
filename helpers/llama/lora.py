"""peft's LoRA adapters inside a fused layer, with their backward pass written out.

An adapter adds `scaling * x @ A.T @ B.T` to its layer's output. Autograd would save x for that in
16 bits. Here the layer recomputes x, as it does for its weights. No adapter is rounded to FP8.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from helpers.families import child
from helpers.llama.ops import Ops

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear

Place = tuple[slice, slice]  # of a block in a matrix
LORA_PARTS = "lora_A", "lora_B", "lora_dropout"


def is_lora(module: nn.Module) -> TypeGuard["LoraLinear"]:
    kind = type(module)
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def base_of(module: nn.Module) -> Any:
    """The `nn.Linear` itself, from under peft's wrapper if it has one."""
    return child(module, "base_layer") if is_lora(module) else module


class Adapter(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scaling: float
    dropout: float
    outputs: slice  # its columns, in the output of a whole `Projection`


def adapters_of(module: nn.Module, outputs: slice) -> list[Adapter]:
    """The adapters that peft's own forward would apply now."""
    if not is_lora(module):
        return []
    if module.disable_adapters or module.merged:
        if module.disable_adapters and module.merged:
            module.unmerge()
        return []
    found, (a, b, drops) = [], [child(module, key)._modules for key in LORA_PARTS]
    for name in module.active_adapters:
        if name in a:
            drop, weights = drops[name], (a[name].weight, b[name].weight)
            dropout = drop.p if drop.training and isinstance(drop, nn.Dropout) else 0.0
            found.append(Adapter(*weights, module.scaling[name], dropout, outputs))
    return found


def blocks(parts: list[Tensor], places: list[Place], size: tuple[int, int], like: Tensor) -> Tensor:
    """A matrix of zeros, in the dtype of `like`, with each part in its place."""
    if len(parts) == 1 and parts[0].shape == size:
        return parts[0].to(like.dtype)
    whole = like.new_zeros(size)
    for part, place in zip(parts, places, strict=True):
        whole[place] = part
    return whole


class AdapterStack:
    """Adapters that read the same input, run as one whose rank is the sum of theirs.

    Their matrices become blocks of one A and one B. Multiplying by the zeros between the blocks
    costs less than launching a matmul for each adapter. With dropout, each adapter needs a masked
    copy of the input. The copies lie side by side, and each block of A reads its own.
    """

    def __init__(self, ops: Ops, adapters: list[Adapter]) -> None:
        self.ops, self.count, self.dropout = ops, len(adapters), adapters[0].dropout
        self.factor = adapters[0].scaling / (1 - self.dropout) if self.dropout < 1 else 0.0
        device = adapters[0].a.device  # a CUDA graph could not be given a new number otherwise
        self.seeds = [torch.randint(2**31, (), device=device)] if self.dropout else []
        self.parameters = [each.a for each in adapters] + [each.b for each in adapters]
        self.a_places, self.b_places, self.rank = [], [], 0
        for index, adapter in enumerate(adapters):
            rank, width = adapter.a.shape
            ranks, start = slice(self.rank, self.rank + rank), index * width if self.dropout else 0
            self.a_places.append((ranks, slice(start, start + width)))
            self.b_places.append((adapter.outputs, ranks))
            self.rank += rank

    def dropped(self, x: Tensor) -> Tensor:
        """Every call draws the same masks, so that no mask has to be saved."""
        return self.ops.dropout(x, self.count, self.dropout, *self.seeds) if self.dropout else x

    def narrow(self, x: Tensor, matrix: Tensor) -> Tensor:
        """factor * x @ matrix, as [tokens, rank]. With beta=0, `addmm_` overwrites."""
        return x.new_empty((x.shape[0], self.rank)).addmm_(x, matrix, beta=0, alpha=self.factor)

    def add_output(self, x: Tensor, out: Tensor) -> None:
        """What it keeps for backward is as thin as the rank, and too small to matter."""
        x, a, b = self.dropped(x), self.parameters[: self.count], self.parameters[self.count :]
        self.a = blocks(a, self.a_places, (self.rank, x.shape[1]), x)
        self.b = blocks(b, self.b_places, (out.shape[1], self.rank), x)
        self.hidden = self.narrow(x, self.a.t())
        out.addmm_(self.hidden, self.b.t())

    def add_input_grad(self, grad: Tensor, d_x: Tensor) -> None:
        self.d_hidden, self.d_b = self.narrow(grad, self.b), grad.t().mm(self.hidden)
        if self.dropout:
            self.ops.dropout_backward(self.d_hidden.mm(self.a), d_x, self.dropout, *self.seeds)
        else:
            d_x.addmm_(self.d_hidden, self.a)

    def parameter_grads(self, x: Tensor) -> list[Tensor]:
        dtype = self.parameters[0].dtype
        d_a, d_b = self.d_hidden.t().mm(self.dropped(x)).to(dtype), self.d_b.to(dtype)
        del self.d_hidden, self.d_b
        return [d_a[place] for place in self.a_places] + [d_b[place] for place in self.b_places]


def stacks(ops: Ops, adapters: list[Adapter]) -> list[AdapterStack]:
    """One for each pair of a scaling and a dropout. Usually, all adapters have the same."""
    groups: dict[tuple[float, float], list[Adapter]] = {}
    for adapter in adapters:
        groups.setdefault((adapter.scaling, adapter.dropout), []).append(adapter)
    return [AdapterStack(ops, group) for group in groups.values()]

"""peft's LoRA adapters inside a fused layer, with their backward pass written out.

An adapter adds `scaling * x @ A.T @ B.T` to its layer's output. Autograd would save x for that in
16 bits. Here the layer recomputes x, as it does for its weights. No adapter is rounded to FP8.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear


def is_lora(module: nn.Module) -> TypeGuard["LoraLinear"]:
    kind = type(module)
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def base_of(module: nn.Module) -> Any:
    """The `nn.Linear` itself, from under peft's wrapper if it has one."""
    return module.base_layer if is_lora(module) else module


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
    if module.disable_adapters and module.merged:
        module.unmerge()
    if module.disable_adapters or module.merged:
        return []
    found = []
    for name in module.active_adapters:
        if name in module.lora_A:
            a, b, drop = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
            dropout = drop.p if drop.training and isinstance(drop, nn.Dropout) else 0.0
            found.append(Adapter(a.weight, b.weight, module.scaling[name], dropout, outputs))
    return found


class AdapterStack:
    """Adapters that read the same input, with their A matrices stacked into one."""

    def __init__(self, adapters: list[Adapter]) -> None:
        self.adapters, self.dropout = adapters, adapters[0].dropout
        self.ranks = [adapter.a.shape[0] for adapter in adapters]
        self.parameters = [each.a for each in adapters] + [each.b for each in adapters]
        self.seed = int(torch.randint(2**62, (), device="cpu")) if self.dropout else 0

    def dropped(self, x: Tensor) -> Tensor:
        """Every call draws the same mask, so that no mask has to be saved."""
        if not self.dropout:
            return x
        generator = torch.Generator(x.device).manual_seed(self.seed)
        return torch.empty_like(x).bernoulli_(1 - self.dropout, generator=generator).mul_(x)

    def add_output(self, x: Tensor, out: Tensor) -> None:
        a = [adapter.a for adapter in self.adapters]
        self.a = (torch.cat(a) if len(a) > 1 else a[0]).to(x.dtype)
        hidden = (self.dropped(x) @ self.a.T).split_with_sizes(self.ranks, 1)
        self.saved = []  # [tokens, rank] and [outputs, rank]: too small to matter
        for adapter, own in zip(self.adapters, hidden, strict=True):
            b, factor = adapter.b.to(x.dtype), adapter.scaling / (1 - self.dropout)
            out[:, adapter.outputs].addmm_(own, b.T, alpha=factor)
            self.saved.append((own, b, factor, adapter.outputs))

    def add_input_grad(self, grad: Tensor, d_x: Tensor) -> None:
        self.d_hidden, self.d_b = grad.new_empty((grad.shape[0], sum(self.ranks))), []
        parts = self.d_hidden.split_with_sizes(self.ranks, 1)
        for (hidden, b, factor, outputs), d_hidden in zip(self.saved, parts, strict=True):
            own = grad[:, outputs]
            d_hidden.addmm_(own, b, beta=0, alpha=factor)  # with beta=0, it overwrites
            self.d_b.append(torch.addmm(b, own.T, hidden, beta=0, alpha=factor))
        if self.dropout:
            d_x += self.dropped(self.d_hidden @ self.a)
        else:
            d_x.addmm_(self.d_hidden, self.a)

    def parameter_grads(self, x: Tensor) -> list[Tensor]:
        d_a = (self.d_hidden.T @ self.dropped(x)).to(self.parameters[0].dtype)
        return [*d_a.split_with_sizes(self.ranks), *self.d_b]


def stacks(adapters: list[Adapter]) -> list[AdapterStack]:
    """With dropout, each adapter has a mask of its own, and so an input of its own."""
    if any(adapter.dropout for adapter in adapters):
        return [AdapterStack([adapter]) for adapter in adapters]
    return [AdapterStack(adapters)] if adapters else []

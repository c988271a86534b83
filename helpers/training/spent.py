"""What the lean optimizer leaves in `.grad`, so that a late use of a gradient is noticed."""

import math
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor

KEEP_GRADIENTS = "call optimizer.remove_hooks() first, which keeps the gradients until step()"
ACCUMULATE = (
    "accumulate gradients. Call step() after every backward pass (in Trainer, "
    "gradient_accumulation_steps=1) and checkpoint shared weights with use_reentrant=False, "
    f"or {KEEP_GRADIENTS}"
)
CLIP = (
    "clip by the global norm. Leave out clip_grad_norm_ (in Trainer, max_grad_norm=0), "
    f"clip each gradient in weight.register_hook(), or {KEEP_GRADIENTS}"
)
RESCALE = (
    "rescale gradients afterwards, and it has started its moments afresh. Train in BF16 with no "
    f"GradScaler, scale or clip each gradient in weight.register_hook(), or {KEEP_GRADIENTS}"
)
USE = (
    "let you, or another optimizer, read or change a gradient afterwards. "
    f"Read or clip each gradient in weight.register_hook(), or {KEEP_GRADIENTS}"
)


class SpentGradient(Tensor):
    """A gradient that has been applied and freed. It has a shape and a 2-norm, but no values.

    It can be cast, zeroed and multiplied by 1. Any other use calls `refuse` with the reason.
    """

    recorded: Tensor
    refuse: Callable[[str], NoReturn]

    def __new__(
        cls,
        like: Tensor,
        norm: Tensor,
        refuse: Callable[[str], NoReturn],
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> "SpentGradient":
        dtype, device = dtype or like.dtype, device or like.device
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=device)
        self.recorded, self.refuse = norm, refuse
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SpentGradient(shape={tuple(self.shape)}, norm={self.recorded:.4g})"

    def _read(self, *_: object, **__: object) -> NoReturn:
        self.refuse(USE)

    tolist = numpy = data_ptr = __reduce_ex__ = _read  # these bypass __torch_dispatch__

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: "torch._ops.OpOverload",
        types: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
    ) -> Tensor | list[Tensor] | None:
        name, (first, *rest), kwargs = op.overloadpacket.__name__, args, kwargs or {}
        if name == "_foreach_norm":
            return [torch.linalg.vector_norm(each, *rest[:1]) for each in first]
        if name in ("_foreach_zero_", "_foreach_mul_"):
            for index, each in enumerate(first):
                factors = [arg[index] if isinstance(arg, list) else arg for arg in rest]
                getattr(each, name.removeprefix("_foreach_"))(*factors)
            return None
        if name == "zero_" or name == "mul_" and _is_one(rest[0]):
            return first
        if name in ("detach", "_to_copy"):
            return cls(
                first, first.recorded, first.refuse, kwargs.get("dtype"), kwargs.get("device")
            )
        if name == "linalg_vector_norm" and rest in ([], [2]):
            return first.recorded.to(first.device, copy=True).as_subclass(_Norm)
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        refuse = next(leaf.refuse for leaf in leaves if isinstance(leaf, cls))
        if any(isinstance(leaf, _Norm) for leaf in leaves):
            refuse(CLIP)
        if name in ("mul_", "div_", "_foreach_div_") or name.endswith("unscale_"):
            refuse(RESCALE)
        in_backward = torch._C._current_graph_task_id() >= 0
        refuse(ACCUMULATE if in_backward and name in ("add", "add_") else USE)


class _Norm(Tensor):
    """A spent gradient's norm. What is computed from it has this type too.

    So a clipping factor is known for one even while it equals 1, and is refused on the first step.
    """

    def __rtruediv__(self, limit: Tensor | complex) -> Tensor:
        if limit == math.inf:  # no limit: the caller only wants the norm
            return torch.full(self.shape, math.inf, device=self.device)
        return super().__rtruediv__(limit)

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def _is_one(factor: object) -> bool:
    if isinstance(factor, Tensor):
        return type(factor) is Tensor and bool((factor == 1).all())
    return factor == 1

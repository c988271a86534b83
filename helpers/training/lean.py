"""AdamW for when weights fill the memory: FP8 moments, and a step taken during backward."""

import functools
import math
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from helpers.errors import DivergedError, SettingError, UnavailableError, as_float, check_is_model
from helpers.hardware.machine import detect
from helpers.training.optimizers import adamw_update, compile_for_each_shape
from helpers.training.run import Run
from helpers.training.spent import ACCUMULATE, RESCALE, USE, SpentGradient

BLOCK = 256  # values that share a scale
MOMENTS = ("mean", "mean_scale", "rms", "rms_scale")
LIMIT = 1e19  # a gradient with a norm below this has squares that fit in FP32


def lean_optimizer(
    model: nn.Module | Run,
    lr: float = 2e-5,
    *,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> "LeanAdamW":
    """AdamW that steps each weight during backward, and frees its gradient at once.

    Both moments are kept in FP8, so a BF16 weight and its state take 4.03 bytes. BF16 weights
    are rounded stochastically: an update far below their spacing still counts on average.
    Vectors, such as biases and the weights of norms, are not decayed. AdamW and FP8 are torchao's.
    It is compiled on a GPU with FP8, and runs uncompiled, and far slower, on a CPU or an older GPU.

    Call `step()` after each backward pass, as usual. A gradient that is not finite leaves its
    weight and state as they were, and all later ones of that pass too. `step()` then raises
    `DivergedError`, and the loop can go on with the next batch.

    Between backward and `step()`, a `.grad` has its shape and its 2-norm but no values. These
    raise `SettingError`, the first three after one backward pass has taken its plain step:

    - gradient accumulation;
    - clipping (give `Trainer` `max_grad_norm=0`), or any other use of the values in `.grad`;
    - a `GradScaler`, or rescaling by hand, after which the moments start afresh;
    - several ranks, under DDP or FSDP.

    A hook from `weight.register_hook` sees the gradient in time, and can clip it. `remove_hooks()`
    leaves an ordinary optimizer, which can do the first three. A new lean optimizer for the same
    weights removes the hooks of the old one.
    """
    model = model.model if isinstance(model, Run) else model
    check_is_model(model)
    lr, eps = as_float("lr", lr), as_float("eps", eps)
    weight_decay = as_float("weight_decay", weight_decay)
    betas = as_float("betas[0]", betas[0]), as_float("betas[1]", betas[1])
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise SettingError("Every weight is frozen. Call requires_grad_() on those to train.")
    defaults: dict[str, object] = {
        "lr": lr,
        "betas": betas,
        "eps": eps,
        "weight_decay": weight_decay,
    }
    for weight in weights:
        _check(weight, defaults)
    _refuse_several_ranks()
    model.zero_grad()
    groups: list[dict[str, object]] = [
        {"params": [weight for weight in weights if weight.dim() > 1]},
        {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    return LeanAdamW(groups, defaults)


class LeanAdamW(torch.optim.Optimizer):
    """What `lean_optimizer` returns."""

    def __init__(self, groups: list[dict[str, object]], defaults: dict[str, object]) -> None:
        self.hooks: dict[Tensor, RemovableHandle] = {}
        # The weights since the last step(), each with the largest gradient norm up to its own.
        self.stepped: dict[Tensor, Tensor] = {}
        super().__init__(groups, defaults)
        weakref.finalize(self, _release, self.stepped)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "hooks": {}, "stepped": {}}  # copied weights have none

    def add_param_group(self, param_group: dict[str, object]) -> None:
        super().add_param_group(param_group)
        hook = _Hook(self, len(self.param_groups) - 1)
        for weight in self.param_groups[-1]["params"]:
            for other in list((weight._post_accumulate_grad_hooks or {}).values()):
                if isinstance(other, _Hook) and (earlier := other.owner()):
                    earlier.remove_hooks()
            self.hooks[weight] = weight.register_post_accumulate_grad_hook(hook)

    def remove_hooks(self) -> None:
        """Stop stepping during backward. From now on `step()` updates the weights."""
        self._settle()
        while self.hooks:
            self.hooks.popitem()[1].remove()

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = torch.enable_grad()(closure)() if closure else None
        waiting = [
            (weight, group)
            for group in self.param_groups
            for weight in group["params"]
            if weight.grad is not None and not isinstance(weight.grad, SpentGradient)
        ]
        for weight, group in waiting:
            if weight in self.stepped:
                self.refuse(USE)
            _check(weight, group)
        if waiting:
            largest = _gather([_norm(weight.grad) for weight, _ in waiting]).max()
            for weight, group in waiting:
                self.update(weight, weight.grad, group, largest)
        count = len(self.stepped)
        if skipped := self._settle():
            self.zero_grad()
            raise DivergedError(
                f"A gradient was not finite, or too large to square, so {skipped} of {count} "
                "weights skipped this step. It reached no weight and no moment. "
                "Go on with the next batch, and lower the learning rate if it happens often."
            )
        return loss

    def update(self, weight: Tensor, grad: Tensor, group: dict[str, Any], norm: Tensor) -> None:
        """Take one weight's step, unless this norm or an earlier one is beyond the limit."""
        state, device = self.state[weight], weight.device
        if self.stepped:
            norm = torch.maximum(norm, next(reversed(self.stepped.values())).to(norm.device))
        rows = weight.detach().contiguous().view(-1, math.gcd(weight.numel(), BLOCK)).data
        if not state:
            for name in ("mean", "rms"):
                state[name] = torch.zeros_like(rows, dtype=torch.float8_e4m3fn)
                state[f"{name}_scale"] = torch.zeros(len(rows), dtype=torch.float32, device=device)
            state["step"] = 0
        step = state["step"] + 1
        settings = step, float(group["lr"]), *group["betas"], group["weight_decay"], group["eps"]
        gradient = grad.to_dense().reshape(rows.shape).data
        moments = [state[name] for name in MOMENTS]
        _kernel(device)(rows, gradient, moments, norm.to(device), *_as_tensors(settings, device))
        if not weight.is_contiguous():
            weight.data.copy_(rows.view_as(weight))
        state["step"], self.stepped[weight] = step, norm

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all(saved["rms_scale"].isfinite().all() for saved in state_dict["state"].values()):
            raise SettingError("The saved moments are not finite. Load an earlier checkpoint.")
        self._settle()
        # The base class would cast the moments and their scales to the weights' dtype.
        super().load_state_dict({**state_dict, "state": {}})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, saved in state_dict["state"].items():
            moments = {name: saved[name].to(weights[index].device) for name in MOMENTS}
            self.state[weights[index]] = {**saved, **moments}

    def refuse(self, reason: str) -> NoReturn:
        """Raise `SettingError`, and leave the optimizer ready for a corrected loop."""
        # A step of AdamW stays near the rate at any scale, but the moments would remember it.
        polluted = list(self.stepped) if reason == RESCALE else []
        self._settle()
        self.zero_grad()
        for weight in polluted:
            del self.state[weight]
        _refuse(reason)

    def _settle(self) -> int:
        """End the pass, and count the weights that skipped it. Only this waits for the device."""
        norms = _gather(list(self.stepped.values())).tolist() if self.stepped else []
        skipped = [w for w, norm in zip(self.stepped, norms, strict=True) if not norm < LIMIT]
        for weight in skipped:
            self.state[weight]["step"] -= 1
        _release(self.stepped)
        return len(skipped)


class _Hook:
    """Steps a group's weights. It does not keep a discarded optimizer alive, and at work."""

    def __init__(self, optimizer: LeanAdamW, group: int) -> None:
        self.owner, self.group = weakref.ref(optimizer), group

    def __call__(self, weight: Tensor) -> None:
        if (optimizer := self.owner()) is None or weight.grad is None:
            return
        if weight in optimizer.stepped:
            optimizer.refuse(ACCUMULATE)
        group = optimizer.param_groups[self.group]
        try:
            _refuse_several_ranks()  # the process group may be younger than the optimizer
            _check(weight, group)
        except SettingError:
            optimizer._settle()
            optimizer.zero_grad()
            raise
        norm = _norm(weight.grad)
        optimizer.update(weight, weight.grad, group, norm)
        weight.grad = SpentGradient(weight.grad, norm, self.refuse)

    def refuse(self, reason: str) -> NoReturn:
        if optimizer := self.owner():
            optimizer.refuse(reason)
        _refuse(reason)


def _release(stepped: dict[Tensor, Tensor]) -> None:
    while stepped:
        weight = stepped.popitem()[0]
        if isinstance(weight.grad, SpentGradient):
            weight.grad = None


def _refuse(reason: str) -> NoReturn:
    raise SettingError(f"The lean optimizer steps during backward, so it cannot {reason}.")


def _check(weight: Tensor, group: dict[str, Any]) -> None:
    """Called before every update too: a schedule or a cast may have changed these since."""
    if weight.dtype not in (torch.float32, torch.bfloat16):
        raise SettingError("The lean optimizer needs FP32 or BF16 weights. Call model.bfloat16().")
    if weight.is_mps:
        raise UnavailableError("Apple's GPUs cannot hold FP8 moments. Call model.cpu().")
    if not (
        all(0 <= group[name] < LIMIT for name in ("lr", "weight_decay"))
        and all(0 <= beta <= 0.9999999 for beta in group["betas"])  # still below 1 in FP32
        and group["eps"] >= 1e-37
    ):
        raise SettingError(
            "Give a finite lr and weight_decay from 0 up, eps from 1e-37 up, "
            "and betas from 0 to 0.9999999."
        )


def _norm(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient.detach().to_dense(), dtype=torch.float32)


def _gather(norms: list[Tensor]) -> Tensor:
    return torch.stack([norm.to(norms[0].device) for norm in norms])


def _refuse_several_ranks() -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise SettingError(
            "The lean optimizer would step each rank before the gradients are averaged. "
            "Train in one process, or use torch.optim.AdamW under DDP or FSDP."
        )


class _Moment:
    """A `StoredMoment` in FP8.

    The second moment is stored as its square root. E4M3 cannot span the squares of a block that
    holds an outlier: the rest would round to zero, and their steps would grow fifty-fold.
    """

    def __init__(self, codes: Tensor, scale: Tensor, sound: Tensor, *, root: bool) -> None:
        self.codes, self.scale, self.sound, self.root = codes, scale, sound, root

    def float(self) -> Tensor:
        if self.root:  # a zero is read as the largest value that rounds to it: the safe side
            return (self.codes.float().clamp(min=2**-10) * self.scale[:, None]).square()
        return self.codes.float() * self.scale[:, None]

    def copy_(self, values: Tensor) -> None:
        codes, scale = _torchao().subclass_fp8.quantize_fp8(
            values.sqrt() if self.root else values, values.shape[1]
        )
        self.codes.copy_(torch.where(self.sound, codes.float(), self.codes.float()))
        self.scale.copy_(torch.where(self.sound, scale, self.scale))


def _torchao() -> ModuleType:
    import torchao.optim  # slow to import

    return torchao.optim


def _adamw(
    rows: Tensor, grad: Tensor, moments: list[Tensor], norm: Tensor, settings: Tensor, noise: Tensor
) -> None:
    sound = norm < LIMIT  # if not, everything is written back as it was
    first = _Moment(moments[0], moments[1], sound, root=False)
    second = _Moment(moments[2], moments[3], sound, root=True)
    (step, *rest), exact = settings.unbind(), rows.float().clone()
    adamw_update(exact, grad, step, (first, second), rest)
    if rows.dtype == torch.bfloat16:
        # Stochastic rounding: add noise to the 16 bits that BF16 lacks, and then cut them off.
        # A draw for each value would cost more than the rest, so each row shifts the same draws.
        row = torch.arange(len(rows), device=rows.device, dtype=torch.int32)[:, None]
        shifted = (noise[: rows.shape[1]] + (row & 0x7FFF) * 40503) & 0xFFFF
        exact = ((exact.view(torch.int32) + shifted) & -0x10000).view(torch.float32)
    rows.copy_(torch.where(sound, exact, rows.float()))


@functools.cache
def _kernel(device: torch.device) -> Callable[..., None]:
    _torchao()
    if device.type != "cuda" or not detect().fused:  # which has tried FP8 in Triton
        return _adamw
    return compile_for_each_shape(_adamw)


@functools.lru_cache(maxsize=16)
def _as_tensors(settings: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """As a tensor, a new setting compiles nothing. The noise depends on the step."""
    generator = torch.Generator(device).manual_seed(int(settings[0]))
    noise = torch.randint(2**16, (BLOCK,), generator=generator, device=device, dtype=torch.int32)
    return torch.tensor(settings, dtype=torch.float32).to(device, non_blocking=True), noise

"""Short runs on a private copy of someone's model, in BF16 and in low precision."""

import copy
import gc
import math
import random
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from helpers.conversion.converter import convert
from helpers.conversion.decoder import ChunkedLoss
from helpers.conversion.masters import SIXTEEN_BITS, give_masters
from helpers.conversion.report import Report
from helpers.conversion.roles import is_linear
from helpers.conversion.whole import mark_whole_models
from helpers.errors import SettingError
from helpers.hardware.machine import detect
from helpers.llama.training_graphs import drop_graphs
from helpers.numerics.recipes import Recipe
from helpers.randomness import all_random_state_private

Loss = Callable[[Any, Any], Tensor]
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
OPTIMIZER = "Pass a function of the weights, such as optimizer=lambda w: torch.optim.AdamW(w)."


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    """For token ids, for a pair of inputs and targets, or for transformers' keyword arguments."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return model(**batch).loss
    if isinstance(batch, Mapping):
        raise SettingError(
            "A batch has no labels. Add batch['labels']: a copy of its input_ids, with -100 for "
            "padding. Or pass loss=lambda model, batch: ..."
        )
    if shifted := isinstance(batch, Tensor) and batch.dim() == 2 and not batch.is_floating_point():
        inputs, targets = batch = batch[:, :-1], batch[:, 1:].long().contiguous()
        if any(isinstance(module, ChunkedLoss) for module in model.modules()):
            return model(input_ids=inputs, labels=targets, shift_labels=targets).loss
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise SettingError(
            "A batch must be token ids, a pair of inputs and targets, or a dict with labels. "
            "For anything else, pass loss=lambda model, batch: ..."
        )
    inputs, targets = batch
    if getattr(model, "can_generate", bool)() and inputs.shape == targets.shape and not shifted:
        is_mask = targets.min() >= 0 and targets.max() <= 1
        if is_mask or ((targets == inputs) | (targets == -100)).all():
            raise SettingError(
                "A pair's second part must be each position's next token. For a mask, or for "
                "transformers' labels, pass dicts of input_ids, attention_mask and labels."
            )
    out = model(inputs)
    return loss_against(getattr(out, "logits", out).float(), targets)


def loss_against(out: Tensor, targets: Tensor) -> Tensor:
    """Mean squared error for floats, and cross-entropy for classes. Nothing is broadcast."""
    regression = targets.is_floating_point()
    wanted = out.shape if regression else out.shape[:-1]
    # Axes of size 1 change no order, and nor does flattening.
    ours, theirs = ([size for size in shape if size != 1] for shape in (wanted, targets.shape))
    flat = min(len(ours), len(theirs)) == 1 and wanted.numel() == targets.numel()
    if not (ours == theirs or flat) or not (regression or out.shape[-1] > 1):
        raise SettingError(
            f"Outputs of shape {[*out.shape]} do not fit {targets.dtype} targets of shape "
            f"{[*targets.shape]}. Give one float for each output, or one integer for each row of "
            "two or more class scores. Or pass loss=lambda model, batch: ..."
        )
    if regression:
        return F.mse_loss(out.flatten(), targets.flatten().float())
    return F.cross_entropy(out.reshape(-1, out.shape[-1]), targets.flatten().long())


def refuse(*_: object) -> None:
    raise SettingError("The loss ran the original model. Compute it with the model passed to it.")


def moved(part: object, device: torch.device, widen: bool = False) -> object:
    """A copy of a batch on `device`, of the same type. A tokenizer's is a `UserDict`."""
    if isinstance(part, Tensor):
        narrow = widen and part.dtype in SIXTEEN_BITS
        return part.detach().to(device, torch.float32 if narrow else part.dtype, copy=True)
    if isinstance(part, UserDict | dict):
        part = copy.copy(part)
        for key in part:
            part[key] = tree_map(lambda inner: moved(inner, device, widen), part[key])
    return part


class Fusion(TypedDict, total=False):
    """The arguments of `convert` that shape a fused model."""

    keep_head: bool | str | None
    fuse: bool
    store_frozen: bool


class ModelCopy:
    """Holds the copy. The original is only ever read. The settings are for `convert`."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizer: MakeOptimizer,
        masters: bool = True,
        **fusion: Unpack[Fusion],
    ) -> None:
        self.masters = masters
        self.original, self.compute_loss, self.make_optimizer = model, loss, optimizer
        self.fusion, self.device = fusion, next(model.parameters()).device
        on_gpu = self.device.type == "cuda"
        self.native_bf16 = on_gpu and detect().has_bf16
        drop_graphs(self.device)  # or a fused copy would work in the original's pool
        gc.collect()  # or garbage would count as memory that others hold
        self.others_bytes = torch.cuda.memory_allocated(self.device) if on_gpu else 0
        self.can_widen = True
        self.renew()

    def renew(self) -> None:
        """A fresh copy of the original, with no conversion, but with any master weights."""
        self.model = nn.Module()  # lets go of the last copy
        self.widened = False
        if self.device.type == "cuda":
            gc.collect()  # the last copy must go first
        try:
            self.model, _ = convert(copy.deepcopy(self.original), "fp32")
            if self.masters:
                mark_whole_models(self.model, give_masters(self.model)[0], converted=False)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, AssertionError) as error:
            raise SettingError(
                f"The model cannot be copied ({error}). Pass one that copy.deepcopy accepts, "
                "before DDP or FSDP wraps it."
            ) from error

    def reset(self, recipe: Recipe | None, keep: Collection[str], engine: str = "auto") -> Report:
        """Back to the original's weights: under `recipe`, or with None as the BF16 baseline."""
        self.renew()
        baseline = "fp32" if self.native_bf16 else "bf16"  # autocast, or else emulation
        precision = recipe.precision if recipe else baseline
        left = {module: name for name, module in self.model.named_modules() if name in keep}
        # Naming a layer keeps all that is in it, so do not name one that holds a converted layer.
        keep = [left[m] for m in left if all(i in left for i in m.modules() if is_linear(i))]
        fusion: Fusion = {"keep_head": False, **(self.fusion if recipe else Fusion())}
        return convert(
            self.model, precision, engine, recipe=recipe, keep=keep, masters=self.masters, **fusion
        )[1]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Inside, a loss that closes over any part of the original is refused before it acts."""
        with ExitStack() as hooks:
            for module in self.original.modules():
                if [*module.parameters()] and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(refuse))
            for weight in self.original.parameters():
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(refuse))
            yield

    def loss(self, batch: object, mixed: bool = True) -> Tensor:
        batch = tree_map(lambda part: moved(part, self.device, self.widened), batch)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed and self.native_bf16):
            value = self.compute_loss(self.model, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise SettingError("The loss must be a tensor of one value. Return its mean.")
        if torch.is_grad_enabled() and not value.requires_grad:
            raise SettingError("The loss has no gradient. Compute it with the model passed to it.")
        return value

    def stepper(self, mixed: bool = True) -> Callable[[object], Tensor]:
        weights = [weight for weight in self.model.train().parameters() if weight.requires_grad]
        optimizer = self.make_optimizer(weights)
        stepped = {w for group in getattr(optimizer, "param_groups", ()) for w in group["params"]}
        if not stepped or not stepped.isdisjoint(self.original.parameters()):
            raise SettingError(f"The optimizer does not train the copy's weights. {OPTIMIZER}")

        def step(batch: object) -> Tensor:
            loss = self.loss(batch, mixed)
            loss.backward()
            optimizer.step()
            self.model.zero_grad()
            return loss.detach()

        return step

    @torch.no_grad()
    def evaluate(self, batches: Sequence[object], mixed: bool = True) -> float:
        self.model.eval()
        return sum(self.loss(batch, mixed).item() for batch in batches) / len(batches)

    def widen(self) -> None:
        """Take all rounding out: any conversion, 16-bit weights, and a loss's own autocast."""
        convert(self.model, "fp32")
        if self.can_widen and not self.widened:
            # Not `float()`, which would narrow FP64.
            self.model._apply(lambda t: t.float() if t.dtype in SIXTEEN_BITS else t)
            self.model.forward = torch.autocast(self.device.type, enabled=False)(self.model.forward)
            self.widened = True

    def score(self, batches: Sequence[object]) -> float:
        """The loss of the master weights themselves, with no rounding. The copy stays so.

        Released weights lie exactly on BF16's grid, so in BF16 their first updates would not show.
        """
        self.widen()
        return self.evaluate(batches, mixed=False)

    def train(
        self, batches: Sequence[object], steps: int, seed: int, mixed: bool = True
    ) -> list[float]:
        """The seed sets the order of the batches, and dropout."""
        shuffler, step = random.Random(seed), self.stepper(mixed)
        epochs = math.ceil(steps / len(batches))
        order = [batch for _ in range(epochs) for batch in shuffler.sample(batches, len(batches))]
        with self.seeded(seed):
            return [step(batch).item() for batch in order[:steps]]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Fixed random draws, which leave the caller's sequence as it was."""
        with all_random_state_private(self.device):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if self.device.type != "cpu":
                state = torch.Generator(self.device).manual_seed(seed).get_state()
                torch.get_device_module(self.device).set_rng_state(state, self.device)
            yield

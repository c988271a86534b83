"""Short runs on a private copy of someone's model, in BF16 and in low precision."""

import copy
import gc
import glob
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from helpers.conversion.converter import convert
from helpers.conversion.report import Report
from helpers.errors import SettingError
from helpers.hardware.machine import detect
from helpers.numerics.recipes import Recipe
from helpers.randomness import private_random_state

Loss = Callable[[Any, Any], Tensor]
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def default_loss(model: Any, batch: Any) -> Tensor:
    """For token ids, for a pair of inputs and targets, or for transformers' keyword arguments."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return model(**batch).loss
    if isinstance(batch, Tensor) and batch.dim() == 2 and not batch.is_floating_point():
        batch = batch[:, :-1], batch[:, 1:]
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise SettingError(
            "A batch must be token ids, a pair of inputs and targets, or a dict with labels. "
            "For anything else, pass loss=lambda model, batch: ..."
        )
    out, targets = model(batch[0]), batch[1]
    out = getattr(out, "logits", out).float()
    if targets.is_floating_point():
        return F.mse_loss(out, targets.float())
    return F.cross_entropy(out.flatten(0, -2), targets.flatten().long())


def refuse(*_: object) -> None:
    raise SettingError("The loss ran the original model. Compute it with the model passed to it.")


class ModelCopy:
    """Holds the copy. The original is only ever read."""

    def __init__(self, model: nn.Module, loss: Loss, optimizer: MakeOptimizer) -> None:
        self.original, self.compute_loss, self.make_optimizer = model, loss, optimizer
        self.device = next(model.parameters()).device
        on_gpu = self.device.type == "cuda"
        self.native_bf16 = on_gpu and detect().has_bf16
        gc.collect()  # or garbage would count as memory that others hold
        self.others_bytes = torch.cuda.memory_allocated(self.device) if on_gpu else 0
        try:
            self.model, _ = convert(copy.deepcopy(model), "fp32")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            raise SettingError(
                f"The model cannot be copied ({error}). Pass one that copy.deepcopy accepts."
            ) from error

    def reset(self, recipe: Recipe | None, keep: Collection[str], engine: str = "auto") -> Report:
        """Back to the original's weights: under `recipe`, or with None as the BF16 baseline."""
        self.model.load_state_dict(self.original.state_dict())
        self.model.zero_grad()
        baseline = "fp32" if self.native_bf16 else "bf16"  # autocast, or else emulation
        precision = recipe.precision if recipe else baseline
        keep = [glob.escape(name) for name, _ in self.model.named_modules() if name in keep]
        return convert(self.model, precision, engine, recipe=recipe, keep=keep, keep_head=False)[1]

    def loss(self, batch: Any, mixed: bool = True) -> Tensor:
        batch = tree_map_only(Tensor, lambda part: part.detach().to(self.device, copy=True), batch)
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=mixed and self.native_bf16),
            self.original.register_forward_pre_hook(refuse),
        ):
            value = self.compute_loss(self.model, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise SettingError("The loss must be a tensor of one value. Return its mean.")
        if torch.is_grad_enabled() and not value.requires_grad:
            raise SettingError("The loss has no gradient. Compute it with the model passed to it.")
        return value

    def stepper(self) -> Callable[[Any], Tensor]:
        weights = [weight for weight in self.model.train().parameters() if weight.requires_grad]
        optimizer = self.make_optimizer(weights)

        def step(batch: Any) -> Tensor:
            loss = self.loss(batch)
            loss.backward()
            optimizer.step()
            self.model.zero_grad()
            return loss.detach()

        return step

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Any]) -> float:
        self.model.eval()
        return sum(self.loss(batch).item() for batch in batches) / len(batches)

    def train(self, batches: Sequence[Any], steps: int, seed: int) -> list[float]:
        """The seed sets the order of the batches, and dropout."""
        shuffler, step = random.Random(seed), self.stepper()
        epochs = math.ceil(steps / len(batches))
        order = [batch for _ in range(epochs) for batch in shuffler.sample(batches, len(batches))]
        with self.seeded(seed):
            return [step(batch).item() for batch in order[:steps]]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Fixed random draws, which leave the caller's sequence as it was."""
        with private_random_state(self.device):
            torch.default_generator.manual_seed(seed)
            if self.device.type != "cpu":
                state = torch.Generator(self.device).manual_seed(seed).get_state()
                torch.get_device_module(self.device).set_rng_state(state, self.device)
            yield

"""Take the batches of a trial from the reader's loader, and name any that cannot be used."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from helpers.assessment.model_copy import ModelCopy, default_loss
from helpers.errors import CourseError, DivergedError, SettingError, explain_out_of_memory
from helpers.randomness import all_random_state_private

MOST_BATCHES = 64  # taken from a longer loader


def take(batches: Iterable[object], device: torch.device) -> list[object]:
    """The first batches. A loader that shuffles will give the order that it would have given."""
    single = isinstance(batches, Tensor | Mapping | str) or not hasattr(batches, "__iter__")
    samplers = [getattr(batches, name, None) for name in ("sampler", "batch_sampler")]
    owners = batches, *samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)
    own = [g for each in owners if isinstance(g := getattr(each, "generator", 0), torch.Generator)]
    with all_random_state_private(device, *own):
        data = [] if single else list(islice(batches, MOST_BATCHES))
    if len(data) < 2:
        raise SettingError("Pass a list of over two batches: some to train on, one to hold out.")
    return data


@contextmanager
def explain_loss(copy: ModelCopy, where: str) -> Iterator[None]:
    """If the default loss does not suit the model, say how to give another."""
    try:
        with explain_out_of_memory("assessing the model", "Pass smaller batches."):
            yield
    except CourseError:
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        if copy.compute_loss is not default_loss:
            error.add_note(f"The loss that was passed to assess failed on {where}.")
            raise
        raise SettingError(
            f"The default loss failed on {where} ({error}). Check the batches, "
            "or pass loss=lambda model, batch: ..."
        ) from error


def check_batches(copy: ModelCopy, batches: Sequence[object]) -> None:
    """Score each batch once. A bad one would stop a run midway, or make it look diverged."""
    for index, batch in enumerate(batches):
        parts = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if not parts or (tensors and not any(t.numel() for t in tensors)):
            raise SettingError(f"Batch {index} is empty. Drop it.")
        one_token = bool(tensors) and all(
            t.shape[1:] == (1,) and not t.is_floating_point() for t in tensors
        )
        with explain_loss(copy, f"batch {index}"):
            try:
                if math.isfinite(copy.evaluate([batch], mixed=False)):
                    continue
            except RuntimeError:  # a model may fail on the empty input that one token leaves
                if not one_token:
                    raise
        if one_token:
            raise SettingError(
                f"Batch {index} has only one token in each sequence, so there is nothing to "
                "predict. Give two tokens or more, or drop it."
            )
        # A language model never predicts its first token.
        labels = [t[:, 1:] if t.dim() == 2 and t.shape[1] > 1 else t for t in tensors]
        if any(t.numel() and (t == -100).all() for t in labels):
            raise SettingError(f"Batch {index} has no label but -100. Fix it, or drop it.")
        if not all(t.isfinite().all() for t in tensors):
            raise DivergedError(
                f"Batch {index} holds NaN or infinity, so its loss is not finite even without FP8. "
                "Fix it, or drop it."
            )
        raise DivergedError(
            f"The loss of batch {index} is not finite even without FP8. "
            "Check that batch, the loss and the model's weights."
        )

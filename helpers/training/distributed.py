"""Data parallelism under `torchrun`. Without a process group, each function acts for one rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from helpers.data.batches import Batch
from helpers.errors import CourseError, SettingError, UnavailableError
from helpers.hardware.machine import default_device, detect
from helpers.model.gpt import GPT
from helpers.training.step import TrainStep

T = TypeVar("T")


def active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if active() else 0


def ranks() -> int:
    return dist.get_world_size() if active() else 1


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other ranks, if `torchrun` started this process."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        yield
        return
    if not dist.is_available():
        raise UnavailableError("This torch was built without distributed. Run without torchrun.")
    device, index = default_device(), int(os.environ["LOCAL_RANK"])
    if device == "mps":
        raise UnavailableError("Ranks cannot share Apple's GPU. Set FP8_COURSE_DEVICE=cpu.")
    if device == "cuda":
        if index >= (count := torch.cuda.device_count()):
            raise UnavailableError(f"Each rank needs its own GPU. Use --nproc-per-node {count}.")
        torch.cuda.set_device(index)
    detect()  # now, because TE's trials would wait for each other once there is a group
    dist.init_process_group("nccl" if device == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def shard(batch: Batch) -> Batch:
    """This rank's rows of a batch that every rank has drawn alike."""
    tokens, targets = batch
    return tokens[rank() :: ranks()], targets[rank() :: ranks()]


def total(value: float) -> float:
    """The sum of every rank's value."""
    if not active():
        return value
    summed = torch.tensor(float(value), dtype=torch.float64, device=detect().device)
    dist.all_reduce(summed)
    return summed.item()


def gather(value: T) -> list[T]:
    """Every rank's value, in order."""
    values = [value] * ranks()
    if active():
        dist.all_gather_object(values, value)
    return values


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 does the work. All get its result or its error, so that none is left waiting."""
    if not active():
        return work()
    outcome: T | CourseError = CourseError()  # a placeholder, until rank 0's arrives
    if rank() == 0:
        try:
            outcome = work()
        except CourseError as error:
            outcome = error
    dist.broadcast_object_list(shared := [outcome])
    if isinstance(outcome := shared[0], CourseError):
        raise outcome
    return outcome


def reduce_amax(model: GPT) -> None:
    """Give every rank the largest amax that any has seen, and so the smallest scale."""
    states = list(model.scales().values())
    if not states or not active():
        return
    rows = torch.stack([torch.cat([-state.scale[None], state.history]) for state in states])
    dist.all_reduce(rows, dist.ReduceOp.MAX)
    for state, row in zip(states, rows, strict=True):
        state.scale.copy_(-row[0])
        state.history.copy_(row[1:])


class ShareOfLoss(nn.Module):
    """One rank's part of the whole batch's mean loss, as the `forward` that DDP must wrap."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self.model.loss(tokens, targets) * (len(tokens) / self.model.size.batch)


# DDP allows `bucket` no annotation but `dist.GradBucket`, which some builds of torch lack.
def add_gradients(state: None, bucket) -> torch.futures.Future[Tensor]:  # type: ignore[no-untyped-def]
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


class ParallelStep(TrainStep):
    """Call it with the whole batch, on every rank. It uses no CUDA graph.

    DDP's habit is to average the gradients of each rank's mean loss. Here the ranks add up shares
    instead, so that a gradient's amax, and its saved scale, do not depend on how many there are.
    """

    def __init__(self, model: GPT, optimizer: str) -> None:
        if model.size.batch < ranks():
            raise SettingError(
                f"A batch of {model.size.batch} cannot be shared among {ranks()} ranks. "
                "Raise the batch, or start fewer."
            )
        super().__init__(model, optimizer=optimizer, graph=False)
        parallel = DistributedDataParallel(ShareOfLoss(model))
        parallel.register_comm_hook(None, add_gradients)
        self.loss = parallel

    def prime(self, tokens: Tensor, targets: Tensor) -> None:
        tokens, targets = (part.to(self.model.device) for part in shard((tokens, targets)))
        self.model.prime_scales(tokens, targets, share=len(tokens) / self.model.size.batch)
        reduce_amax(self.model)

    def __call__(self, tokens: Tensor, targets: Tensor) -> Tensor:
        loss = super().__call__(*shard((tokens, targets)))
        reduce_amax(self.model)  # TE has done so already, and this changes nothing there
        dist.all_reduce(loss)
        return loss

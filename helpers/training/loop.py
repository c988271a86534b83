"""The training loop that every engine shares."""

import gc
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from helpers.data.batches import Data, as_data
from helpers.errors import DivergedError, SettingError, at_least, explain_out_of_memory
from helpers.hardware.choice import Choice, choose
from helpers.model.gpt import GPT, activation_dtype, as_gpt, build_model, check_memory
from helpers.numerics.recipes import Recipe
from helpers.progress import progress_bar
from helpers.randomness import private_random_state
from helpers.sizes import Size, get_size
from helpers.training import distributed
from helpers.training.checkpoint import Checkpoint, Settings
from helpers.training.interrupt import DeferredInterrupt
from helpers.training.optimizers import learning_rate, lower_the_rate
from helpers.training.run import Run
from helpers.training.saving import Store
from helpers.training.state import capture, restore_training, seed_generators
from helpers.training.step import TrainStep

MOST_STEPS = 10**9  # a checkpoint keeps 16 bytes for each


def train(
    data: Data,
    precision: str = "fp8",
    engine: str = "auto",
    size: str | Size = "tiny",
    steps: int = 200,
    seed: int = 0,
    eval_every: int = 50,
    out: str | os.PathLike[str] | None = None,
    *,
    save_every: int | None = None,
    resume: bool = False,
    recipe: str | Recipe | None = None,
    optimizer: str = "adamw",
    graph: bool = True,
    progress: bool = True,
    on_step: Callable[[Run], None] | None = None,
) -> Run:
    """Train a GPT on `data`. Runs with one seed get the same first weights and the same batches.

    out: a folder to save the run in: every `save_every` steps (by default, at each evaluation),
        at the end, and on Ctrl-C, SIGTERM or SIGHUP. Without one, Ctrl-C keeps the run in memory.
    resume: continue the run in `out`, or one in memory. Repeat its other arguments.
        To train a finished run further, raise `steps`.
    recipe: "delayed", "current", "block" or a `Recipe`; FP8's default is delayed scaling.
    optimizer: "adamw", or "adamw-8bit" to shrink its state on a GPU.
    graph: on a GPU, replay each step from a CUDA graph.
    on_step: called after every step with the run so far.
    """
    data, size, seed = as_data(data), get_size(size), at_least("seed", seed, 0)
    steps = at_least("steps", steps, 1, up_to=MOST_STEPS)
    eval_every = at_least("eval_every", eval_every, 1)
    if save_every is not None and out is None:
        raise SettingError("save_every needs somewhere to save. Give a folder as out.")
    save_every = at_least("save_every", eval_every if save_every is None else save_every, 1)
    data.check_fits(size)
    doing = f"training ({size.name})"
    remedy = "Lower the batch with size=get_size(size, batch=...) (--batch), or use a smaller size."
    check_memory(least_bytes(size, choose(precision, engine, recipe)), doing, remedy)

    already_allocated = start_counting_memory()
    model = build_model(size, precision, engine, recipe=recipe, seed=seed)
    precision = model.choice.precision
    settings = Settings(data.digest, precision, size, model.recipe, steps, seed, optimizer)
    with (
        explain_out_of_memory(doing, remedy),
        private_random_state(model.choice.device),
        Store(out) as store,
    ):
        run, take_step = start(model, data, settings, store.open(settings, resume), graph)
        title, show = f"{run.label}, seed {seed}", progress and distributed.rank() == 0
        with (
            DeferredInterrupt(endings=out is not None) as request,
            progress_bar(steps, title, show, initial=len(run.losses)) as bar,
        ):
            for step in range(len(run.losses), steps):
                done, batch = step + 1, data.batch(size, step, seed)
                take_step.set_lr(learning_rate(step, steps, size.lr))
                started = time.perf_counter()
                loss = take_step(*batch).item()  # waits for the GPU
                run.step_times_ms.append(1000 * (time.perf_counter() - started))
                run.losses.append(finite(loss, model, done))
                if done % eval_every == 0 or done == steps:
                    if model.device.type == "cuda" and run.peak_mib is None:
                        # Evaluation's own tensors are no part of a training step.
                        peak = torch.cuda.max_memory_allocated()
                        run.peak_mib = (peak - already_allocated) / 2**20
                    run.val_losses[done] = finite(evaluate(model, data, shared=True), model, done)
                    bar.set_postfix_str(f"validation loss {run.val_loss:.3f}", refresh=False)
                if on_step is not None:
                    on_step(run)
                with suppress(OSError):  # a closed terminal or pipe must not prevent the save
                    bar.update()
                stop = distributed.total(request.pressed) > 0  # every rank stops, or none
                if stop or (out is not None and (done % save_every == 0 or done == steps)):
                    store.save(capture(run, take_step, settings))
                if stop:  # raised, so that a loop over runs cannot take a short one for whole
                    raise KeyboardInterrupt(
                        f"Interrupted after step {done} of {steps}. {store.how_to_go_on()}"
                    )
        store.finished(settings)
    return run


def least_bytes(size: Size, choice: Choice) -> int:
    """A floor under a step's memory on one rank. Notebook 7 counts the same parts.

    The weights and their moments take 6 bytes a weight or more. On top come the saved activations,
    and later the gradients.
    """
    value = activation_dtype(choice, choice.recipe).itemsize
    saved = 14 if choice.engine == "fused" else 12 * value  # per token, layer and unit of width
    activations = saved * size.layers * size.width * size.tokens // distributed.ranks()
    return 6 * size.weights + max(activations, 4 * size.weights)


def start(
    model: GPT, data: Data, settings: Settings, saved: Checkpoint | None, graph: bool
) -> tuple[Run, TrainStep]:
    """A run that is ready for its next step: its first, or the one after `saved`."""
    if distributed.active():
        take_step: TrainStep = distributed.ParallelStep(model, settings.optimizer)
    else:
        take_step = TrainStep(model, optimizer=settings.optimizer, graph=graph)
    if saved is not None:
        batch = data.batch(settings.size, saved.step, settings.seed)
        return restore_training(saved, take_step, batch), take_step
    seed_generators(settings.seed)
    if model.recipe.prime:
        take_step.prime(*data.batch(settings.size, 0, settings.seed))
    return Run(model, settings.seed, trained_with={0: model.choice.label}), take_step


def evaluate(model: GPT | Run, data: Data, *, shared: bool = False) -> float:
    """The validation loss, in nats per byte. It leaves the model and its scales as they were.

    shared: divide the work among `torchrun`'s ranks, which must then all make this call.
    """
    model, data, total, count = as_gpt(model), as_data(data), 0.0, 0
    remedy = "Free some memory, or use a model with a smaller batch."
    with model.evaluating(), explain_out_of_memory("evaluating", remedy):
        for batch in data.val_batches(model.size):
            count += len(batch[0])
            tokens, targets = distributed.shard(batch) if shared else batch
            if len(tokens):
                loss = model.loss(tokens.to(model.device), targets.to(model.device))
                total += loss.item() * len(tokens)
    return (distributed.total(total) if shared else total) / count


def finite(loss: float, model: GPT, step: int) -> float:
    if not math.isfinite(loss):
        remedy = lower_the_rate(model.size.lr)
        if model.choice.precision not in ("fp32", "bf16"):
            remedy += "; if BF16 trains at this rate, the precision is at fault"
        raise DivergedError(f"The loss is {loss} at step {step} ({model.choice.label}). {remedy}.")
    return loss


def start_counting_memory() -> int:
    """Reset the GPU's peak, and return the bytes that other tensors already hold."""
    if not torch.cuda.is_initialized():
        return 0
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()

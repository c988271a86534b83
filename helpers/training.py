"""The training loop that every engine shares."""

import gc
import math
import time
from collections.abc import Callable

import torch

from helpers.data import Data
from helpers.errors import DivergedError, SettingError, at_least, explain_out_of_memory
from helpers.model import GPT, build_model, private_random_state
from helpers.optimizers import learning_rate
from helpers.progress import progress_bar
from helpers.recipes import Recipe
from helpers.run import Run
from helpers.sizes import Size, get_size
from helpers.step import TrainStep


def train(
    data: Data,
    precision: str = "fp8",
    engine: str = "auto",
    size: str | Size = "tiny",
    steps: int = 200,
    seed: int = 0,
    eval_every: int = 50,
    *,
    recipe: str | Recipe | None = None,
    optimizer: str = "adamw",
    graph: bool = True,
    progress: bool = True,
    on_step: Callable[[Run], None] | None = None,
) -> Run:
    """Train a GPT on `data`. Runs with one seed start from the same weights and see the same batches.

    recipe: "delayed", "current", "block" or a `Recipe`; FP8's default is delayed scaling.
    optimizer: "adamw", or "adamw-8bit" to shrink its state on a GPU.
    graph: on a GPU, replay each step from a CUDA graph.
    on_step: called after every step with the run so far.
    """
    if not isinstance(data, Data):
        raise SettingError(f"data is a {type(data).__name__}. Pass helpers.load_text(path).")
    size = get_size(size)
    at_least("steps", steps, 1)
    at_least("eval_every", eval_every, 1)
    data.check_fits(size)

    already_allocated = start_counting_memory()
    model = build_model(size, precision, engine, recipe=recipe, seed=seed)
    run = Run(model, seed)
    remedy = f"Lower the batch, as in size=helpers.get_size(size, batch={max(size.batch // 2, 1)})."
    with (
        explain_out_of_memory(f"training ({size.name})", f"{remedy} Or choose a smaller size."),
        private_random_state(model.choice.device),
        progress_bar(steps, f"{model.choice.label}, seed {seed}", show=progress) as bar,
    ):
        torch.manual_seed(seed)  # for dropout
        take_step = TrainStep(model, optimizer=optimizer, graph=graph)
        if model.recipe.prime:
            model.prime_scales(*(part.to(model.device) for part in data.batch(size, 0, seed)))
        for step in range(steps):
            batch = data.batch(size, step, seed)
            take_step.set_lr(learning_rate(step, steps, size.lr))
            started = time.perf_counter()
            loss = take_step(*batch).item()  # waits for the GPU
            run.step_times_ms.append(1000 * (time.perf_counter() - started))
            run.losses.append(finite(loss, model, step + 1))
            if (step + 1) % eval_every == 0 or step + 1 == steps:
                if model.device.type == "cuda" and run.peak_mib is None:
                    # Evaluation's own tensors are no part of a training step.
                    run.peak_mib = (torch.cuda.max_memory_allocated() - already_allocated) / 2**20
                run.val_losses[step + 1] = finite(evaluate(model, data), model, step + 1)
                bar.set_postfix_str(f"validation loss {run.val_loss:.3f}", refresh=False)
            if on_step is not None:
                on_step(run)
            bar.update()
    return run


def evaluate(model: GPT, data: Data) -> float:
    """The validation loss, in nats per byte. It leaves the model and its scales as they were."""
    total, count = 0.0, 0
    with model.evaluating():
        for tokens, targets in data.val_batches(model.size):
            loss = model.loss(tokens.to(model.device), targets.to(model.device))
            total, count = total + loss.item() * len(tokens), count + len(tokens)
    return total / count


def finite(loss: float, model: GPT, step: int) -> float:
    if not math.isfinite(loss):
        remedy = f"Lower the learning rate from {model.size.lr:g}, with size=get_size(size, lr=...)"
        if model.choice.precision not in ("fp32", "bf16"):
            remedy += "; if precision='bf16' trains at this rate, the precision is at fault"
        raise DivergedError(f"The loss is {loss} at step {step} ({model.choice.label}). {remedy}.")
    return loss


def start_counting_memory() -> int:
    """Reset the GPU's peak, and return the bytes that other tensors already hold."""
    if not torch.cuda.is_initialized():
        return 0
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()

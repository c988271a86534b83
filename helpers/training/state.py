"""Move a run's state into a checkpoint, and back into any engine on any device."""

from types import ModuleType

import torch
from torch import Tensor

from helpers.data.batches import Batch
from helpers.errors import CheckpointError, DivergedError
from helpers.model.gpt import GPT
from helpers.randomness import seeded_generator
from helpers.sizes import VOCABULARY
from helpers.training import distributed
from helpers.training.checkpoint import Checkpoint, Settings, State
from helpers.training.optimizers import lower_the_rate
from helpers.training.run import Run
from helpers.training.step import TrainStep


def model_tensors(model: GPT) -> dict[str, Tensor]:
    """Live views: reading them saves the model, and writing to them loads it."""
    tensors = {f"weights.{name}": weight for name, weight in model.state_dict().items()}
    for name, state in model.scales().items():
        tensors |= {f"fp8.{name}.scale": state.scale, f"fp8.{name}.history": state.history}
    return tensors


def optimizer_tensors(step: TrainStep) -> dict[str, Tensor]:
    """Live views too. `load_state_dict` would replace tensors that must stay on the GPU."""
    tensors = {}
    for name, weight in step.model.named_parameters():
        state = step.optimizer.state[weight]
        if not state:  # AdamW would make these during its first step
            state["step"] = torch.zeros((), device=weight.device if weight.is_cuda else "cpu")
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in range(2))
        for key, value in state.items():
            if hasattr(value, "codes"):  # torchao's 8-bit tensor wraps three plain ones
                for part in "codes", "scale", "qmap":
                    tensors[f"optimizer.{name}.{key}.{part}"] = getattr(value, part)
            else:
                tensors[f"optimizer.{name}.{key}"] = value
    return tensors


def generators(model: GPT) -> dict[str, ModuleType]:
    """The modules that get and set this rank's random state."""
    device = model.device.type
    modules = {"cpu": torch} | ({} if device == "cpu" else {device: getattr(torch, device)})
    return {f"random.{distributed.rank()}.{name}": module for name, module in modules.items()}


def seed_generators(seed: int, step: int = 0) -> None:
    """For dropout and stochastic rounding, which must not repeat from one rank to the next."""
    torch.manual_seed((seed + 1_000_003 * distributed.rank() + 7919 * step) % 2**64)


def capture(run: Run, step: TrainStep, settings: Settings) -> Checkpoint:
    """Every rank must call this, between two steps. Only rank 0's copy has the model in it."""
    taken = len(run.losses)
    if not all(weight.isfinite().all() for weight in run.model.parameters()):
        raise DivergedError(
            f"The weights are not finite after step {taken} ({run.label}), so they were not "
            f"saved. {lower_the_rate(settings.size.lr)}."
        )
    shape = 2, settings.size.batch, settings.size.context
    tensors = {
        "losses": torch.tensor(run.losses, dtype=torch.float64),
        "step_times_ms": torch.tensor(run.step_times_ms, dtype=torch.float64),
        # Random bytes, never the user's text: a checkpoint gets shared.
        "next_batch": torch.randint(VOCABULARY, shape, generator=seeded_generator(0)).byte(),
    }
    random = {name: module.get_rng_state() for name, module in generators(run.model).items()}
    for states in distributed.gather(random):
        tensors |= states
    if distributed.rank() == 0:
        for name, live in (model_tensors(run.model) | optimizer_tensors(step)).items():
            tensors[name] = live.detach().to("cpu", copy=True).contiguous()
    state: State = {
        "step": taken,
        "val_losses": list(run.val_losses.items()),
        "trained_with": list(run.trained_with.items()),
        "peak_mib": run.peak_mib,
        "loss_scaler": step.scaler.state_dict(),
    }
    return Checkpoint(settings, state, tensors)


def restore_run(saved: Checkpoint, model: GPT, batch: Batch | None = None) -> Run:
    """The weights, the scales and the history: all that it takes to generate."""
    live = model_tensors(model)
    fill({name: live[name] for name in live if name.startswith("weights.")}, saved)
    if live.keys() - saved.tensors.keys():
        # This engine has a scale that the one which saved the run did not. Measure it.
        parts = batch or saved.tensors["next_batch"]
        tokens, targets = (part.long().to(model.device) for part in parts)
        model.prime_scales(*distributed.shard((tokens, targets)))
    fill({name: live[name] for name in live if name in saved.tensors and "fp8." in name}, saved)
    return Run(
        model,
        saved.settings.seed,
        losses=saved.tensors["losses"].tolist(),
        val_losses=dict(saved.state["val_losses"]),
        step_times_ms=saved.tensors["step_times_ms"].tolist(),
        peak_mib=saved.state["peak_mib"],
        trained_with=dict(saved.state["trained_with"]),
    )


def restore_training(saved: Checkpoint, step: TrainStep, batch: Batch) -> Run:
    """And the optimizer and the random state: all that it takes to go on."""
    run = restore_run(saved, step.model, batch)
    distributed.reduce_amax(step.model)
    fill(optimizer_tensors(step), saved)
    step.scaler.load_state_dict(saved.state["loss_scaler"])
    seed_generators(run.seed, saved.step)  # for a rank or a device that is new to this run
    for name, module in generators(step.model).items():
        if name in saved.tensors:
            module.set_rng_state(saved.tensors[name])
    if saved.step < saved.settings.steps:
        run.peak_mib = None  # measured afresh, on this device
        if run.label != run.trained_with[max(run.trained_with)]:
            run.trained_with[saved.step] = run.label
    return run


def fill(live: dict[str, Tensor], saved: Checkpoint) -> None:
    for name, tensor in live.items():
        if name not in saved.tensors or saved.tensors[name].shape != tensor.shape:
            raise CheckpointError(
                f"The checkpoint has no {name} of shape {list(tensor.shape)}, which its settings "
                "call for. Copy it again, or train in a new folder."
            )
        tensor.copy_(saved.tensors[name])

"""A live training run, in the form of the recorded ones, so that one figure can show either."""

import statistics

from helpers.training.run import Run


def row(case: str, run: Run) -> dict[str, object]:
    """A run as plain data, with its training losses averaged over windows of 20 steps."""
    means = [statistics.mean(run.losses[i : i + 20]) for i in range(0, len(run.losses), 20)]
    return {
        "case": case,
        "precision": run.precision,
        "engine": run.engine,
        "seed": run.seed,
        "peak_mib": round(run.peak_mib or 0, 1),
        "val_steps": list(run.val_losses),
        "val_losses": [round(loss, 5) for loss in run.val_losses.values()],
        "losses": [round(loss, 4) for loss in means],
    }

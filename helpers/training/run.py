"""What training returns: the model, its history, and what really ran."""

import statistics
from dataclasses import dataclass, field

from helpers.model.generation import generate
from helpers.model.gpt import GPT


@dataclass(repr=False, eq=False)
class Run:
    model: GPT
    seed: int = 0
    losses: list[float] = field(default_factory=list)  # one per step
    val_losses: dict[int, float] = field(default_factory=dict)  # by the number of steps taken
    step_times_ms: list[float] = field(default_factory=list)
    peak_mib: float | None = None  # allocated on the GPU by this run; None on other devices
    # The label of what trained it, by the steps taken before: a run can resume on another machine.
    trained_with: dict[int, str] = field(default_factory=dict)

    @property
    def val_loss(self) -> float:
        """The last validation loss, in nats per byte; NaN before the first."""
        return self.val_losses[max(self.val_losses)] if self.val_losses else float("nan")

    @property
    def step_ms(self) -> float:
        """The median time of a step, evaluation excluded."""
        return statistics.median(self.step_times_ms or [float("nan")])

    @property
    def engine(self) -> str:
        return self.model.choice.engine

    @property
    def precision(self) -> str:
        return self.model.choice.precision

    @property
    def label(self) -> str:
        """Precision, engine and device, for a table or a legend."""
        return self.model.choice.label

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 50,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        seed: int = 0,
    ) -> str:
        """The prompt and its continuation. `helpers.generate` takes many prompts at once."""
        texts = generate(self.model, [prompt], max_new_tokens, temperature, top_k=top_k, seed=seed)
        return texts[0]

    def __repr__(self) -> str:
        return f"Run({self.label}, {len(self.losses)} steps, validation loss {self.val_loss:.4f})"

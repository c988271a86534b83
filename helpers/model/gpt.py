"""The mini GPT. One definition and one set of parameter names serve every engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.engines import block_class
from helpers.engines.plain import Block
from helpers.errors import OutOfMemoryError, SettingError, at_least, explain_out_of_memory
from helpers.hardware.choice import Choice, choose
from helpers.hardware.machine import detect
from helpers.model.priming import PASSES, primed_pass
from helpers.numerics.recipes import Recipe
from helpers.numerics.scaling import DelayedScale
from helpers.randomness import private_random_state, seeded_generator
from helpers.sizes import VOCABULARY, Size, get_size

ACTIVATION_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
MOST_LAYERS = 1000  # a million thin ones would fit in memory, but take an hour to build


def activation_dtype(choice: Choice, recipe: Recipe) -> torch.dtype:
    if choice.engine == "emulated" and not recipe.compiled:
        return torch.float32
    return ACTIVATION_DTYPES.get(choice.precision, torch.bfloat16)


class GPT(nn.Module):
    """Token ids [batch, time] in, FP32 logits [batch, time, 256] out. `build_model` makes one.

    Weights are FP32 whatever the precision. Only the blocks' linear layers go below 16 bits.
    Delayed scales prime themselves in the first forward and backward pass, unless they were loaded.
    """

    primed = False  # once it is True, no pass checks `is_cold`, which waits for the GPU

    def __init__(
        self, size: Size, choice: Choice, recipe: Recipe, seed: int = 0, draw_on: str = "cpu"
    ) -> None:
        super().__init__()
        self.size, self.choice, self.recipe = size, choice, recipe
        self.dtype = activation_dtype(choice, recipe)
        # FP8 matmuls need a multiple of 16 rows. A coarser step also spares cuDNN from planning
        # attention afresh at every length that generation passes through.
        self.pad_to = 64 if choice.device == "cuda" and self.dtype != torch.float32 else 1
        block = block_class(choice.engine)
        with private_random_state(choice.device), torch.device(choice.device):
            self.embedding = nn.Embedding(VOCABULARY, size.width)  # also the output head
            self.positions = nn.Embedding(size.context, size.width)
            self.blocks = nn.ModuleList(block(size, recipe, i) for i in range(size.layers))
            self.norm = block.final_norm(size.width)
        self.initialize(seed, draw_on)

    @torch.no_grad()
    def initialize(self, seed: int, draw_on: str = "cpu") -> None:
        """GPT-2's scheme. Drawn on the CPU, a seed means the same weights on every device."""
        generator = seeded_generator(seed, draw_on)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                adds_to_stream = name.endswith(("proj.weight", "fc2.weight"))
                std = 0.02 / (2 * self.size.layers) ** 0.5 if adds_to_stream else 0.02
                weight.copy_(torch.randn(weight.shape, generator=generator, device=draw_on)).mul_(
                    std
                )

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.dim() != 2 or not 0 < tokens.shape[1] <= self.size.context:
            raise SettingError(
                f"The tokens have shape {list(tokens.shape)}. "
                f"Give [batch, time], with time from 1 to {self.size.context}."
            )
        if self.recipe.scaling == "delayed" and not self.primed and torch.is_grad_enabled():
            return torch.compiler.disable(self.prime_if_cold)(tokens)
        return self.logits(tokens)

    def prime_if_cold(self, tokens: Tensor) -> Tensor:
        # A CUDA graph must not record the priming. The warm-up before its capture has done that.
        capturing = tokens.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing or not any(weight.requires_grad for weight in self.blocks.parameters()):
            return self.logits(tokens)
        self.primed = not self.is_cold()
        if self.primed:
            return self.logits(tokens)
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return primed_pass(partial(self.logits, tokens.clone()), weights)

    def is_cold(self) -> bool:
        """Whether the recipe asks for priming, and no gradient has been measured yet."""
        scales = [state.scale for name, state in self.scales().items() if name.endswith("grad")]
        return self.recipe.prime and bool(scales) and all(scale == 1 for scale in scales)

    def logits(self, tokens: Tensor) -> Tensor:
        time = tokens.shape[1]
        x = (self.embedding(tokens) + self.positions.weight[:time]).to(self.dtype)
        x = F.dropout(x, self.size.dropout, self.training)
        if time % self.pad_to:  # attention is causal, so no real token sees the padding
            x = F.pad(x, (0, 0, 0, -time % self.pad_to))
        with self.block(0).context():
            for block in self.blocks:
                x = block(x)
        return F.linear(self.norm(x[:, :time]), self.embedding.weight.to(self.dtype)).float()

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy, in nats per byte."""
        return F.cross_entropy(self(tokens).flatten(0, 1), targets.flatten())

    def block(self, index: int) -> Block:
        block = self.blocks[index]
        assert isinstance(block, Block)
        return block

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def scales(self) -> dict[str, DelayedScale]:
        """Delayed-scaling state by names such as "blocks.0.fc1.grad", the same in every engine."""
        return {
            f"blocks.{index}.{name}": state
            for index in range(self.size.layers)
            for name, state in self.block(index).scales().items()
        }

    def prime_scales(self, tokens: Tensor, targets: Tensor, share: float = 1.0) -> None:
        """Measure the delayed scales on this batch now, as after loading other weights.

        `share` is the part of the batch that these tokens are, when several ranks divide it.
        """
        if not self.scales():
            return
        self.primed = True
        with private_random_state(self.choice.device), torch.enable_grad():
            for _ in range(PASSES):
                (share * self.loss(tokens, targets)).backward()
                self.zero_grad()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout, no gradients, and no trace left in the scales."""
        was_training = self.training
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            self.train(was_training)


class HoldsGPT(Protocol):
    """A `Run`, which is accepted wherever its model is."""

    model: GPT


def as_gpt(model: GPT | HoldsGPT) -> GPT:
    found = getattr(model, "model", model)
    if not hasattr(found, "evaluating"):  # not isinstance: torch.compile wraps a GPT
        raise SettingError(
            f"model is a {type(model).__name__}, not the course's GPT. "
            "Pass what train(), load_run() or build_model() returned."
        )
    return cast(GPT, found)


def check_memory(needed: int, doing: str, remedy: str) -> None:
    """Refuse at once what cannot fit. A CPU would fill its memory until the process is killed."""
    if (gib := detect().memory_gib) and needed > gib * 2**30:
        raise OutOfMemoryError(
            f"Out of memory while {doing}: it needs at least {needed / 2**30:,.0f} GiB, "
            f"and {detect().name} has {gib:.0f}. {remedy}"
        )


def build_model(
    size: str | Size = "tiny",
    precision: str = "fp8",
    engine: str = "auto",
    *,
    recipe: str | Recipe | None = None,
    seed: int = 0,
) -> GPT:
    """A GPT with fresh weights. `model.choice` says what will really run, and why."""
    size = get_size(size)
    at_least("seed", seed, 0)
    choice = choose(precision, engine, recipe)
    doing, remedy = f"building the model ({size.name})", "Choose a smaller size."
    check_memory(4 * size.weights, doing, remedy)
    at_least("layers", size.layers, 1, up_to=MOST_LAYERS)
    with explain_out_of_memory(doing, remedy):
        return GPT(size, choice, choice.recipe, seed)

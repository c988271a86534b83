"""One optimizer step, replayed from a CUDA graph on a GPU."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from helpers.model.gpt import GPT
from helpers.training.optimizers import make_optimizer

EAGER_STEPS = 3  # before capture: they create the optimizer's state and cuDNN's plans


@cache
def side_stream() -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream. Each new one costs cuBLAS a workspace."""
    return torch.cuda.Stream()


class TrainStep:
    """Call it with a batch: it runs forward, backward and AdamW, and returns the loss.

    A small model's step is hundreds of short kernels, and Python cannot launch them as fast as
    the GPU finishes them. With `graph`, the launches are recorded once and then replayed.
    """

    def __init__(
        self,
        model: GPT,
        *,
        optimizer: str = "adamw",
        clip: float | None = 1.0,
        graph: bool = True,
    ) -> None:
        self.model, self.clip = model, clip
        self.optimizer = make_optimizer(model, optimizer, model.size.lr)
        self.scaler = torch.amp.GradScaler(
            model.device.type, enabled=model.choice.precision == "fp16"
        )
        self.loss: Callable[[Tensor, Tensor], Tensor] = model.loss  # or a compiled version of it
        # Unless the optimizer is fused, GradScaler asks the GPU whether to step, as no graph can.
        asks = self.scaler.is_enabled() and optimizer != "adamw"
        self.wants_graph = graph and model.device.type == "cuda" and not asks
        self.graph: torch.cuda.CUDAGraph | None = None
        self.calls = 0

    def prime(self, tokens: Tensor, targets: Tensor) -> None:
        self.model.prime_scales(tokens.to(self.model.device), targets.to(self.model.device))

    def set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)  # in place: a graph remembers addresses, not numbers
            else:
                group["lr"] = lr

    def eager(self, tokens: Tensor, targets: Tensor) -> Tensor:
        loss = self.loss(tokens, targets)
        self.scaler.scale(loss).backward()
        if self.clip is not None:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()  # frees the gradients before the next step's activations
        return loss.detach()

    def __call__(self, tokens: Tensor, targets: Tensor) -> Tensor:
        self.calls += 1
        device = self.model.device
        if not self.wants_graph:
            return self.eager(tokens.to(device), targets.to(device))
        if self.calls <= EAGER_STEPS:
            side_stream().wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream()):
                loss = self.eager(tokens.to(device), targets.to(device))
            torch.cuda.current_stream().wait_stream(side_stream())
            return loss
        if self.graph is None:
            self.tokens, self.targets = tokens.to(device, copy=True), targets.to(device, copy=True)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=side_stream()):  # records; runs nothing
                self.result = self.eager(self.tokens, self.targets)
        self.tokens.copy_(tokens)
        self.targets.copy_(targets)
        self.graph.replay()
        return self.result.clone()

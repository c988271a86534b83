"""Emulated serving precisions for a pretrained model, and a test of whether one is good enough."""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.analysis.validation import kl_divergence
from helpers.errors import SettingError, at_least, one_of
from helpers.numerics.formats import FORMATS
from helpers.numerics.scaling import FP32, amax, quantize_dequantize, scale_for
from helpers.numerics.schemes import fake_quantize
from helpers.serving.pretrained import Pretrained

# Bits of a value, bits of a scale, and the values that share one (None: a whole row).
# A tensor's one FP32 scale is too small to count.
STORAGE: dict[str, tuple[int, int, int | None]] = {
    "bf16": (16, 0, None),
    "fp8-tensor": (8, 0, None),
    "fp8-row": (8, 32, None),
    "int8-tensor": (8, 0, None),
    "int8-row": (8, 32, None),
    "nvfp4": (4, 8, 16),
    "mxfp4": (4, 8, 32),
}


def quantize(x: Tensor, scheme: str) -> Tensor:
    """The FP32 values that `x` stands for once stored. Rows and blocks lie along the last axis."""
    if one_of("scheme", scheme, STORAGE) == "bf16":
        return x.bfloat16().float()
    if not scheme.startswith(("fp8", "int8")):
        return fake_quantize(x, scheme)
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True) if scheme.endswith("row") else amax(x)
    if scheme.startswith("fp8"):
        return quantize_dequantize(x, scale_for(largest, FORMATS["e4m3"]), FORMATS["e4m3"])
    scale = (127 / largest).clamp(max=FP32.max)  # a row of zeros stays zeros
    return (x * scale).round_().div_(scale)


def row_bytes(length: int, scheme: str) -> float:
    """What a row of `length` values takes, with its scales."""
    bits, scale_bits, block = STORAGE[one_of("scheme", scheme, STORAGE)]
    return (length * bits + scale_bits * math.ceil(length / (block or length))) / 8


@dataclass(frozen=True)
class Plan:
    """A scheme for each of the three decisions.

    A row is one output's weights, one token's activations, or one head's key or value for a token.
    `keep` names the linear layers whose weights and inputs stay in BF16, as "blocks.2.fc2" or
    "*.fc2". Embeddings, norms, the output head and attention's own arithmetic are left alone.
    """

    weights: str = "bf16"
    activations: str = "bf16"
    kv: str = "bf16"
    keep: Collection[str] = ()

    def __post_init__(self) -> None:
        for scheme in self.weights, self.activations, self.kv:
            one_of("scheme", scheme, STORAGE)
        if isinstance(self.keep, str):
            raise SettingError(f"keep is one string. Give a list of them: [{self.keep!r}].")
        object.__setattr__(self, "keep", tuple(self.keep))

    def schemes(self, names: Collection[str]) -> dict[str, tuple[str, str]]:
        """The scheme of each layer's weights, and of its input."""
        chosen = dict.fromkeys(names, (self.weights, self.activations))
        for pattern in self.keep:
            if not (kept := [name for name in names if fnmatchcase(name, pattern)]):
                raise SettingError(
                    f"No layer matches {pattern!r}. Use names such as {next(iter(names))!r}."
                )
            chosen |= dict.fromkeys(kept, ("bf16", "bf16"))
        return chosen


@contextmanager
def applied(lm: Pretrained, plan: Plan) -> Iterator[None]:
    """Inside, the model follows the plan. Afterwards it is exactly as it was."""
    layers = lm.linears()
    with ExitStack() as undo:
        for name, (weights, activations) in plan.schemes(layers).items():
            layer = layers[name]
            weight = layer.get_parameter("weight")
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = quantize(weight.data.T, weights).T  # it is stored as [inputs, outputs]
            undo.enter_context(layer.register_forward_pre_hook(partial(round_input, activations)))
            if name.endswith("qkv"):
                hook = partial(round_keys_and_values, plan.kv, lm.model.config.n_head)
                undo.enter_context(layer.register_forward_hook(hook))
        yield


def round_input(scheme: str, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return quantize(inputs[0], scheme)


def round_keys_and_values(scheme: str, heads: int, _: nn.Module, __: object, qkv: Tensor) -> Tensor:
    """GPT-2 caches its keys and values just as this layer makes them, so they are rounded here.

    A model with rotary positions rotates its keys first, and would need them rounded after that.
    """
    query, *cached = qkv.unflatten(-1, (3, heads, -1)).unbind(-3)
    return torch.stack([query, *(quantize(part, scheme) for part in cached)], -3).flatten(-3)


def logits(lm: Pretrained, plan: Plan, tokens: Tensor) -> Tensor:
    """[sequences, length, vocabulary], in one pass."""
    with applied(lm, plan):
        return lm.logits(tokens)


def weight_bytes(lm: Pretrained, plan: Plan) -> float:
    """The whole model, with two bytes for each weight that is outside the blocks' linear layers."""
    total = 2.0 * sum(weight.numel() for weight in lm.model.parameters())
    layers = lm.linears()
    for name, (scheme, _) in plan.schemes(layers).items():
        inputs, outputs = layers[name].get_parameter("weight").shape
        total += outputs * (row_bytes(inputs, scheme) - 2 * inputs)
    return total


def kv_bytes(lm: Pretrained, plan: Plan) -> float:
    """What each token adds to the cache: a key and a value for every head of every block."""
    config = lm.model.config
    return 2 * config.n_layer * config.n_head * row_bytes(config.n_embd // config.n_head, plan.kv)


@dataclass(frozen=True)
class Score:
    """A candidate against its reference. Each `*_error` is a standard error over sequences."""

    perplexity: float
    rise: float  # of perplexity: 0.01 is 1% above the reference's
    rise_error: float
    kl: float  # KL(reference || candidate), in nats a token
    kl_error: float
    top1: float  # the share of positions at which both rank the same token first
    top1_error: float


def score(reference: Tensor, candidate: Tensor, tokens: Tensor) -> Score:
    """Compare any two models' logits [sequences, length, vocabulary] on the same `tokens`."""
    if tokens.dim() != 2 or not reference.shape[:-1] == candidate.shape[:-1] == tokens.shape:
        raise SettingError(
            f"The logits have shapes {list(reference.shape)} and {list(candidate.shape)}, and the "
            f"tokens {list(tokens.shape)}. Run both models on the same [sequences, length] tokens."
        )
    at_least("The number of sequences", tokens.shape[0], 2)
    at_least("The length of a sequence", tokens.shape[1], 2)
    rows = []
    # Neighbouring tokens share their fate, so the sequence is the unit that error bars count.
    for ours, theirs, ids in zip(reference, candidate, tokens, strict=True):
        kl = kl_divergence(ours, theirs).mean().item()
        before, after = (
            F.cross_entropy(x[:-1].float(), ids[1:].to(x.device)).item() for x in (ours, theirs)
        )
        same = (ours.argmax(-1).cpu() == theirs.argmax(-1).cpu()).float().mean().item()
        rows.append([after, after - before, kl, same])
    table = torch.tensor(rows, dtype=torch.float64)
    perplexity, ratio = table.mean(0)[:2].exp().tolist()
    kl, top1 = table.mean(0)[2:].tolist()
    _, gap_error, kl_error, top1_error = (table.std(0) / len(rows) ** 0.5).tolist()
    return Score(perplexity, ratio - 1, ratio * gap_error, kl, kl_error, top1, top1_error)


@dataclass(frozen=True)
class Limits:
    """How much change a product can bear. There are no defaults, because only its owner knows."""

    rise: float  # at most
    kl: float  # at most
    top1: float  # at least

    def __post_init__(self) -> None:
        numbers = all(isinstance(value, int | float) for value in vars(self).values())
        if not (numbers and self.rise >= 0 and self.kl >= 0 and 0 <= self.top1 <= 1):
            raise SettingError(f"{self}: give rise and kl from 0 up, and top1 from 0 to 1.")


@dataclass(frozen=True)
class Acceptance:
    """True only for a pass, so that `assert accept(...)` refuses what it cannot vouch for."""

    outcome: str  # "pass", "fail", or "unsure", which more text may settle
    reasons: tuple[str, ...] = ()  # the measures that failed, or else those in doubt

    def __bool__(self) -> bool:
        return self.outcome == "pass"

    def __str__(self) -> str:
        return f"{self.outcome} ({', '.join(self.reasons)})" if self.reasons else self.outcome


def accept(result: Score, limits: Limits) -> Acceptance:
    """Pass if every measure is two standard errors inside its limit; fail if one is as far out."""
    margins = {
        "perplexity": (limits.rise - result.rise, result.rise_error),
        "KL": (limits.kl - result.kl, result.kl_error),
        "top-1": (result.top1 - limits.top1, result.top1_error),
    }
    failed = [n for n, (room, error) in margins.items() if room == -math.inf or room < -2 * error]
    if failed:
        return Acceptance("fail", tuple(failed))
    doubts = [name for name, (room, error) in margins.items() if not room >= 2 * error]
    return Acceptance("unsure", tuple(doubts)) if doubts else Acceptance("pass")

"""`compare`: run two language models on the same text, and score one against the other."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.analysis.validation import twin
from helpers.conversion.mixins import without_fp8
from helpers.conversion.selection import is_quantized
from helpers.errors import SettingError, explain_out_of_memory
from helpers.model.gpt import GPT
from helpers.numerics.recipes import PLAIN_PRECISIONS
from helpers.shipping.tally import Score, Tally, measure, real_tokens
from helpers.shipping.unwrapping import unwrapped

CHUNK = 2048  # positions whose logits are held at once


@torch.no_grad()
def compare(reference: nn.Module, candidate: nn.Module, batches: object) -> Score:
    """Score a causal language model against another. Each runs where it is, in eval mode.

    reference: it runs without FP8, even if it is converted, and is left as it was. So
        `compare(model, model, batches)` measures what a conversion's rounding costs.
    batches: one batch, or any iterable of them. A batch is token ids [sequences, length], or a
        dict with `input_ids` and perhaps an `attention_mask`. If it has `labels`, a token whose
        label is -100 is read, but its prediction is not scored.

    Each sequence runs alone and without its padding, so the score does not depend on the batches'
    shapes. With one sequence in all, the errors are infinite.
    """
    for model in reference, candidate:
        if not isinstance(model, nn.Module):
            raise SettingError(f"A model is a {type(model).__name__}. Pass two torch.nn.Modules.")
        if type(unwrapped(model)).__name__.endswith("ForMaskedLM"):
            raise SettingError("A model fills in masked tokens. Pass a causal language model.")
        if {w.is_meta for w in model.parameters()} == {True} and not hasattr(model, "_hf_hook"):
            raise SettingError("A model is on the meta device. Load its weights.")
    if is_quantized(reference) or any(
        type(m).__name__ == "Float8Linear" for m in reference.modules()
    ):
        raise SettingError(
            "The reference rounds to FP8 itself. Pass the model that it was made from, and put "
            "the reference first."
        )
    if (
        isinstance(gpt := unwrapped(reference), GPT)
        and gpt.choice.precision not in PLAIN_PRECISIONS
    ):
        reference = twin(gpt, "fp32")
    tally, remedy = Tally(), "Move one of them to another device, or use shorter sequences."
    with ExitStack() as undo, explain_out_of_memory("running both models", remedy):
        for module in {*reference.modules(), *candidate.modules()}:
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        context = min(context_of(reference), context_of(candidate))
        for ids, labels in sequences(batches):
            if len(ids) > context:
                raise SettingError(
                    f"A sequence has {len(ids):,} tokens, and a model's context holds {context:,}. "
                    f"Cut the text: call tokenizer(texts, truncation=True, max_length={context})."
                )
            tally.add(measure_sequence(reference, candidate, ids, labels))
    return tally.score()


def context_of(model: nn.Module) -> float:
    """The most tokens that it can read, or infinity if it names no limit."""
    if isinstance(model := unwrapped(model), GPT):
        return model.size.context
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", config)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(limit, int) or limit < 1:
        return math.inf
    rope = getattr(config, "rope_parameters", None) or {}  # a scaled rotation reaches further
    trained = rope.get("original_max_position_embeddings", limit)
    return max(limit, int(trained * (rope.get("factor") or 1)))


def measure_sequence(
    reference: nn.Module, candidate: nn.Module, ids: Tensor, labels: Tensor
) -> Tensor:
    targets = F.pad(labels[1:], (0, 1), value=-100)
    scored = torch.cat([labels[1:], labels[-1:]]) != -100  # the last position has a KL too
    parts = []
    for rows in torch.arange(len(ids)).split(CHUNK):
        so_far = ids[: rows[-1] + 1]
        with without_fp8(reference):
            ours = last_logits(reference, so_far, len(rows))
        theirs = last_logits(candidate, so_far, len(rows))
        if ours.shape != theirs.shape:
            raise SettingError(
                f"The models choose among {ours.shape[1]} and {theirs.shape[1]} tokens. "
                "Compare two models that have the same vocabulary."
            )
        parts.append(measure(ours, theirs, targets[rows], scored[rows]))
        del ours, theirs
    return torch.stack(parts).sum(0)


def last_logits(model: Any, ids: Tensor, count: int) -> Tensor:
    """[count, vocabulary]. A model from transformers computes no others."""
    model, options = unwrapped(model), {}
    if hasattr(model, "get_input_embeddings"):
        options = {"use_cache": False, "logits_to_keep": count}
        if ids.min() < 0 or ids.max() >= len(model.get_input_embeddings().weight):
            raise SettingError("A token is outside the vocabulary. Use the model's own tokenizer.")
    devices = (weight.device for weight in model.parameters() if not weight.is_meta)
    out = model(ids[None].to(next(devices, "cpu")), **options)
    out = out.get("logits") if isinstance(out, Mapping) else getattr(out, "logits", out)
    out = out[0] if isinstance(out, tuple) else out
    if not isinstance(out, Tensor) or out.dim() != 3 or out.shape[1] < count:
        raise SettingError(
            f"A {type(model).__name__} gave no logits [sequences, length, vocabulary]. "
            "Pass a causal language model, with its head."
        )
    return out[0, -count:]


def sequences(batches: object) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's tokens and labels, without padding. A packed row is cut into its texts."""
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | Tensor):
        batches = [batches]
    for batch in batches:
        fields = batch if isinstance(batch, Mapping) else {"input_ids": batch}
        ids = token_rows(fields.get("input_ids"), "input_ids")
        real = real_tokens(token_rows(fields.get("attention_mask", ids * 0 + 1), "masks"), ids)
        labels = token_rows(fields.get("labels", ids), "labels")
        positions = token_rows(fields.get("position_ids", real.cumsum(1) - 1), "position_ids")
        if labels.shape != ids.shape or positions.shape[1] != ids.shape[1]:
            raise SettingError("Give the labels and position_ids the shape of the input_ids.")
        labels, positions = ids.where(labels != -100, -100), positions.expand_as(ids)
        for row, own, places, mask in zip(ids, labels, positions, real, strict=True):
            cuts = (places[mask] == 0).nonzero()[:, 0]
            texts = zip(row[mask].tensor_split(cuts), own[mask].tensor_split(cuts), strict=True)
            yield from (text for text in texts if len(text[0]))


def token_rows(values: object, name: str) -> Tensor:
    """Whole numbers [sequences, length], on the CPU."""
    try:
        rows = torch.atleast_2d(torch.as_tensor(values)).cpu()
        if rows.dim() == 2 and (rows == rows.long()).all():
            return rows.long()
    except (TypeError, ValueError, RuntimeError):
        pass
    raise SettingError(
        f"A batch's {name} are not whole numbers [sequences, length]. "
        "Pass batches such as tokenizer(texts, padding=True, return_tensors='pt')."
    )

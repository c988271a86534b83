"""What `convert(fuse=True)` mixes into a model from transformers: its layers, its head, itself."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.conversion import user_code
from helpers.conversion.linears import Converted, compute_dtype
from helpers.conversion.mixins import Fp8Module, is_active, mix_in, plain_forward
from helpers.conversion.packing import may_pack, packed
from helpers.conversion.whole import WholeModel
from helpers.errors import SettingError
from helpers.families import family_of, family_of_class, head_layers, part
from helpers.llama import ops_for
from helpers.llama.call import fused_layer
from helpers.llama.decoding_graphs import REPLAYS
from helpers.llama.loss import Head, HeadLoss, TiedLookup
from helpers.llama.training_graphs import USERS

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class FusedLayer(Fp8Module):
    in_tuple: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Granite's layer returns a tuple in transformers 5.0, to have room for attention weights.
        cls.in_tuple = "output_attentions" in inspect.signature(cls.original.forward).parameters

    @torch.compiler.disable
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        **options: Any,
    ) -> Tensor | tuple[Tensor]:
        if not is_active(self, FusedLayer):
            options |= {
                "attention_mask": attention_mask,
                "position_embeddings": position_embeddings,
            }
            return plain_forward(self, hidden_states, **options)
        # This comes first, because transformers 5.0 patches attention to collect those weights.
        config = getattr(part(self, family_of(self).attention), "config", None)
        if options.get("output_attentions", config and config.output_attentions):
            raise SettingError("Fused layers return no attention weights. Convert without fuse.")
        if why := user_code.patched_class(self.original) or user_code.in_layer(self):
            raise SettingError(
                f"A layer has changed since it was fused: {why}. Convert the model again, and that "
                "layer gets drop-in linears."
            )
        x = hidden_states.to(compute_dtype(hidden_states))
        inputs = x, position_embeddings, attention_mask, options
        with torch.cuda.device_of(x):
            out = fused_layer(self, ops_for(self.engine, x), *inputs)
        return (out,) if self.in_tuple else out

    def before_restoring(self) -> None:
        REPLAYS.pop(self, None)
        USERS.pop(self, None)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.before_restoring()  # a model that leaves the GPU must leave no graphs there
        return super()._apply(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"fused in FP8, engine={self.engine}"


class ChunkedHead(Fp8Module):
    """Given each position's label too, it returns the summed loss in place of the logits."""

    attributes: ClassVar[tuple[str, ...]] = (*Fp8Module.attributes, "fp8_grads")
    fp8_grads: bool
    weight: Tensor

    def forward(
        self, input: Tensor, labels: Tensor | None = None, tied: Tensor | None = None
    ) -> Tensor:
        if not is_active(self, ChunkedHead):
            return plain_forward(self, input)
        if labels is None:
            return super().forward(input)
        if labels.shape != input.shape[:-1]:
            raise SettingError(
                f"The labels have shape {list(labels.shape)}, and the tokens "
                f"{list(input.shape[:-1])}. Give a label for each token, or -100 to ignore it."
            )
        fp8_logits, fp8_grads = isinstance(self, Converted), self.fp8_grads
        if fp8_grads and len(self.weight) % 16:
            why = (
                f"The vocabulary now has {len(self.weight)} words, and FP8 needs a multiple of 16. "
                "Resize it with pad_to_multiple_of=16, or convert the model again."
            )
            if fp8_logits:
                raise SettingError(why)
            warnings.warn(f"The head's gradients stay out of FP8. {why}", stacklevel=1)
            fp8_grads = False
        dtype = compute_dtype(input)  # FP16 cannot hold a gradient that is summed over tokens
        x = input.flatten(0, -2).to(torch.float32 if dtype == torch.float16 else dtype)
        labels, ops = labels.to(x.device).flatten().contiguous(), ops_for(self.engine, x)
        head = Head(ops, self.weight, fp8_logits, fp8_grads)
        weight = self.weight if tied is None else tied
        with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
            return HeadLoss.apply(x, weight, labels, head, torch.is_grad_enabled())


class ChunkedFp8Head(ChunkedHead, Converted):
    """Its logits, when they are wanted, are those of a drop-in FP8 layer."""

    attributes = Converted.attributes
    fp8_grads = True


@contextmanager
def loss_from_head(
    table: nn.Embedding, heads: list[nn.Module], targets: Tensor, divisor: float
) -> Iterator[None]:
    """Inside, the head is handed the targets, and a tied one its weight from `TiedLookup`.

    Its input is divided by `divisor`, which divides the logits.
    """
    tied: list[Tensor] = []
    kind: type = type(table)
    scaled = family_of_class(kind, "TextScaledWordEmbedding")  # Gemma's

    def hand_over(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor, ...]:
        return args[0] if divisor == 1 else args[0] / divisor, targets, *tied

    def look_up(_: nn.Module, args: tuple[Tensor], rows: Tensor) -> Tensor:
        padding = -1 if table.padding_idx is None else table.padding_idx
        rows, weight = TiedLookup.apply(args[0], table.weight, padding)
        tied[:] = [weight]
        return rows * part(table, "embed_scale").to(rows.dtype) if scaled else rows

    replaced = "forward" in vars(table)
    plain = (scaled or kind is nn.Embedding) and not (replaced or table.scale_grad_by_freq)
    plain = plain and not any(map(user_code.patched_class, (nn.Embedding, kind)))
    with ExitStack() as hooks:
        # Adding rows one by one is exact enough only in FP32.
        if plain and table.weight.dtype == torch.float32 and heads[-1].weight is table.weight:
            hooks.enter_context(table.register_forward_hook(look_up, prepend=True))
        for head in heads:
            hooks.enter_context(head.register_forward_pre_hook(hand_over))
        yield


class ChunkedLoss(WholeModel):
    """A language model that, in training, hands the labels to its head and returns no logits."""

    get_input_embeddings: Callable[[], nn.Embedding]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        signature = inspect.signature(cls.original.forward)
        names = list(signature.parameters)[1:]

        def chunked_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            original = cls.original.forward  # it may have been patched since
            if not is_active(self, ChunkedLoss):
                return original(self, *args, **kwargs)
            return self.run(original, **dict(zip(names, args, strict=False)), **kwargs)

        vars(chunked_forward)["__signature__"] = signature  # Trainer and generate read it
        cls.forward = chunked_forward  # type: ignore[method-assign]

    @torch.compiler.disable
    def run(self, forward: Any, **inputs: Any) -> Any:
        whole = isinstance(keep := inputs.get("logits_to_keep", 0), int) and not keep
        if not self.training or inputs.get("labels") is None or not whole:
            return forward(self, **inputs)
        heads = head_layers(self)
        why = user_code.patched_class(self.original) or user_code.in_loss(self)
        if why or not all(isinstance(head, ChunkedHead) for head in heads):
            warnings.warn(
                f"The logits are held whole, because {why or 'the head has been replaced'}. "
                "Convert the model again to silence this.",
                stacklevel=1,
            )
            return forward(self, **inputs)

        labels, settings = inputs.pop("labels"), inputs
        if user_code.mentions(self, "CrossEntropyLoss"):  # Gemma 3's own, in transformers 5.0
            mask, settings = inputs.get("attention_mask"), {}
            if mask is not None:
                labels = labels.masked_fill(mask[:, -labels.shape[1] :].to(labels) == 0, -100)
        ignored = settings.get("ignore_index", -100)
        if (targets := settings.get("shift_labels")) is None:  # each position predicts the next
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
        targets = targets.long().masked_fill(targets == ignored, -100)
        if may_pack(self, inputs, FusedLayer):
            inputs, targets = packed(self, inputs, targets)
        divisor = user_code.after_head(self, "logits_scaling") or 1
        with loss_from_head(self.get_input_embeddings(), heads, targets, divisor):
            out = forward(self, **inputs)

        # The sum is where the logits would be, so the model has divided it too.
        total = out[0] if divisor == 1 else out[0] * divisor
        count = settings.get("num_items_in_batch")
        count = torch.as_tensor((targets != -100).sum() if count is None else count).to(total)
        # With no label at all, transformers' loss is NaN and its gradients are zero.
        loss = torch.where(count > 0, total / count.clamp(min=1e-6), torch.nan)
        if isinstance(out, tuple):
            return loss, None, *out[1:]
        return type(out)(loss=loss, **{key: out[key] for key in out if key != "logits"})


def chunk_loss(model: PreTrainedModel, engine: str) -> None:
    """Give a language model the chunked loss and nothing else, as a fair baseline needs."""
    for head in head_layers(model):
        mix_in(head, ChunkedHead, engine=engine, fp8_grads=False)
    mix_in(model, ChunkedLoss)

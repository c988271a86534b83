"""The sizes of a language model that its costs depend on, read from a transformers config."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import torch

from helpers.conversion.converter import convert
from helpers.data.corpus import offline
from helpers.errors import SettingError
from helpers.hub import on_meta, quiet_transformers

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# A model's shape, its name or folder, its config, or the model itself.
Described: TypeAlias = "Shape | str | os.PathLike[str] | PretrainedConfig | PreTrainedModel"
ATTENTIONS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    heads: int
    kv_heads: int
    head: int  # the size of one
    vocabulary: int
    matrices: tuple[tuple[int, int, int], ...]  # in the blocks: inputs, outputs, and how many
    tied: bool = False  # whether the head shares the embedding's weight
    expert_weights: int = 0  # the part of `matrices` that belongs to a mixture of experts
    experts_used: float = 1.0  # the share of those experts that one token goes to
    convertible: bool = True  # whether the blocks' layers are nn.Linear, of widths that FP8 takes
    fusable: bool = True  # by `convert(fuse=True)`

    @property
    def block_weights(self) -> int:
        return sum(inputs * outputs * count for inputs, outputs, count in self.matrices)

    @property
    def mlp(self) -> int:
        """The MLP's width, which is the widest input of any linear layer."""
        return max(inputs for inputs, _, _ in self.matrices)

    @property
    def table_weights(self) -> int:
        """In the embedding, and as many in the head."""
        return self.vocabulary * self.width

    @classmethod
    def of(cls, source: Described) -> "Shape":
        """From a config, a model's name or folder, or a model. No weight is read."""
        if isinstance(source, Shape):
            return source
        model = weightless(source)
        config, table = model.config, model.get_input_embeddings().weight
        heads = getattr(config, "num_attention_heads", None)
        kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", ())
        unusual = getattr(config, "kv_lora_rank", None) or {*kinds} - ATTENTIONS
        if not heads or unusual or not config.num_hidden_layers:
            raise unknown(config)
        report = convert(model, fuse=True)[1]
        layers = [layer for layer in report.layers if "output head" not in layer.reason]
        found = Counter((layer.inputs, layer.outputs) for layer in layers)
        stacks = [w for n, w in model.named_parameters() if w.dim() == 3 and "expert" in n]
        for weight in stacks:
            found[weight.shape[2], weight.shape[1]] += len(weight)
        used = getattr(config, "num_experts_per_tok", 1) / len(stacks[0]) if stacks else 1
        shape = cls(
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None)
            or (1 if getattr(config, "multi_query", False) else heads),
            head=getattr(config, "head_dim", None) or config.hidden_size // heads,
            vocabulary=len(table),
            matrices=tuple((*sizes, count) for sizes, count in found.items()),
            tied=model.get_output_embeddings().weight is table,
            expert_weights=sum(weight.numel() for weight in stacks),
            experts_used=used,
            convertible=all(
                layer.converted and isinstance(model.get_submodule(layer.name), torch.nn.Linear)
                for layer in layers
            ),
            fusable=bool(report.fused),
        )
        counted = shape.block_weights + shape.table_weights * (1 if shape.tied else 2)
        others = (w for n, w in model.named_parameters() if not re.search("wpe|position", n))
        if sum(weight.numel() for weight in others if weight.dim() > 1) > 1.02 * counted:
            raise unknown(config)  # it keeps weights somewhere else
        return shape


def unknown(config: "PretrainedConfig") -> SettingError:
    return SettingError(
        f"Costs are known for decoders with ordinary attention and MLPs, and {config.model_type} "
        "is not one. Measure it with helpers.assess."
    )


def weightless(source: Described) -> "PreTrainedModel":
    """The causal language model that `source` describes, on the meta device."""
    with quiet_transformers() as transformers:
        config = getattr(source, "config", source)
        try:
            if isinstance(source, str | os.PathLike):
                config = transformers.AutoConfig.from_pretrained(
                    os.path.expanduser(source), local_files_only=offline(), trust_remote_code=False
                )
            if not isinstance(config, transformers.PretrainedConfig):
                raise ValueError(f"it is a {type(config).__name__}")
            text = config.get_text_config(decoder=True)  # without any vision tower
            causal = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if config.is_encoder_decoder or not causal:
                raise unknown(config)
            return on_meta(text)
        except SettingError:
            raise
        except (OSError, ValueError) as error:
            raise SettingError(
                f"No language model can be read from {str(source)[:60]!r} "
                f"({str(error).splitlines()[0][:200]}). Give a transformers config, a model, a "
                "folder with a config.json, or the name of a model that you can download."
            ) from None

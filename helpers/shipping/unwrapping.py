"""The plain model inside a training run's wrappers and adapters, read without changing it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from helpers.conversion.mixins import is_adapted, restore
from helpers.errors import SettingError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def unwrapped(module: Any) -> Any:
    """The module inside those of DDP, `torch.compile` and PyTorch's activation checkpointing."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod", module._modules.get("_checkpoint_wrapped_module"))
    return module if inner is None else unwrapped(inner)


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    """The same, and from inside peft's model too. Its layers still hold their adapters."""
    model = unwrapped(model)
    if not hasattr(type(model), "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise SettingError("A learned prompt cannot be merged into the weights. Train with LoRA.")
    return base_model(model.get_base_model())


def plain_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each part of the plain model that computes the same, after its prefix in a `state_dict`."""
    module = unwrapped(module)
    for name, weight in module.named_parameters(prefix[:-1], recurse=is_adapted(module)):
        if weight.is_meta or type(weight) is not nn.Parameter:
            what = "has no values in memory" if weight.is_meta else f"is a {type(weight).__name__}"
            raise SettingError(
                f"{name} {what}. Load the whole model, on the CPU if need be, with no sharding, "
                "offloading or quantization, and export that."
            )
    if is_adapted(module):
        yield from plain_modules(merged(module, prefix[:-1]), prefix)
        return
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from plain_modules(child, f"{prefix}{name}.")


def merged(layer: Any, name: str) -> nn.Module:
    """An FP32 copy of peft's layer on the CPU, with its active adapters merged into it."""
    on_cpu = {id(w): nn.Parameter(w.data.to("cpu", copy=True), False) for w in layer.parameters()}
    layer, active = copy.deepcopy(layer, on_cpu), not layer.disable_adapters
    for module in layer.modules():
        restore(module)
    layer.float()  # a sum in 16 bits would round a small update away
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(active, False, None)
        if active != layer.merged:
            layer.merge() if active else layer.unmerge()
    except RuntimeError as error:
        raise SettingError(f"peft cannot merge {name} ({error}). Train with plain LoRA.") from None
    return layer.get_base_layer()

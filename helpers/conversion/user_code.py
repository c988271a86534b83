"""Find code of the user's that a fused layer or the chunked loss would skip.

They call none of the parts that they replace. So each of those must be just as its library wrote
it: no hook, no other class, and no patch. This is checked by `convert`, and again in every call.
Each function returns what it found, or an empty string.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module

from helpers.conversion.mixins import has_own_forward, is_sharded, own_class
from helpers.families import family_of, family_of_class, head_layers, part
from helpers.llama.lora import is_lora

if TYPE_CHECKING:
    from transformers import PreTrainedModel

GLOBAL_HOOKS = [
    getattr(torch_module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
ROTATION = "apply_rotary_pos_emb", "rotate_half"
SILU = ("torch.nn.modules.activation", "SiLU"), ("transformers.activations", "SiLUActivation")


@functools.cache
def is_original(function: Any, home: str, name: str) -> bool:
    """Whether this is the function that the module `home` defines, under transformers' wrappers.

    A patch can copy a function's name, but not the module and the name that its code was made in.
    """
    if isinstance(function, nn.Module):  # the `kernels` package puts some functions into modules
        inner = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        return type(function).__name__ == "Func" and is_original(inner, home, name)
    made_in = getattr(function, "__globals__", {}).get("__name__", "")
    if inner := getattr(function, "__wrapped__", None):
        return made_in.startswith(("transformers.", "kernels.")) and is_original(inner, home, name)
    return made_in == home and function.__code__.co_qualname == name


def patched_function(module: ModuleType, *names: str) -> str:
    for name in names:
        if not is_original(getattr(module, name), module.__name__, name):
            return f"{module.__name__}.{name} is patched"
    return ""


def patched_class(kind: Any) -> str:
    if is_original(kind.forward, kind.__module__, f"{kind.__qualname__}.forward"):
        return ""
    return f"{kind.__name__}.forward is patched"


def around_every_linear() -> str:
    if any(GLOBAL_HOOKS):
        return "a hook is registered for every module"
    if F.linear is not torch._C._nn.linear:
        return "torch.nn.functional.linear is patched"
    return patched_class(nn.Linear)


def in_part(name: str, module: nn.Module) -> str:
    # transformers leaves this hook behind, and only `output_attentions` needs it.
    hooks = (getattr(hook, "__name__", "") for hook in module._forward_hooks.values())
    hooked = module._forward_hooks and any(hook != "output_capturing_hook" for hook in hooks)
    others = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    placing = vars(module).get("_hf_hook")  # a `device_map`'s, which may load the weights
    offloaded = placing and getattr(placing, "offload", True)
    if hooked or others or offloaded or has_own_forward(module):
        return f"{name} has a hook, a forward of its own, or offloaded weights"
    if not is_original(type(module).__call__, torch_module.__name__, "Module._wrapped_call_impl"):
        return f"{type(module).__name__}.__call__ is patched"
    return patched_class(own_class(module))


def in_class(module: nn.Module, role: str) -> str:
    if family_of_class(own_class(module), role):
        return patched_class(own_class(module))
    sharded = is_sharded(module)
    advice = "convert before fully_shard" if sharded else "only transformers' own is known"
    return f"its {role} is a {type(module).__name__}; {advice}"


def in_projection(name: str, module: Any) -> str:
    linears, others = [module], []
    if is_lora(module):
        if module.lora_variant or any(module.lora_bias.values()):
            return f"{name} has a variant of LoRA, such as DoRA"
        linears = [module.base_layer, *module.lora_A.values(), *module.lora_B.values()]
        others = [module, *module.lora_dropout.values()]
    known = all(type(dropout) in (nn.Dropout, nn.Identity) for dropout in others[1:])
    if not known or any(own_class(linear) is not nn.Linear for linear in linears):
        return f"{name} is no plain nn.Linear, and no LoRA around one"
    return next(filter(None, (in_part(name, each) for each in linears + others)), "")


def in_layer(layer: nn.Module) -> str:
    """In a decoder layer's parts, or in the functions that they call."""
    family = family_of(layer)
    roles = {family.attention: "Attention", family.mlp: "MLP"}
    for path, role in (roles | dict.fromkeys(family.norms + family.head_norms, "RMSNorm")).items():
        module = part(layer, path)
        if why := in_class(module, role) or in_part(path, module):
            return why
    kind = type(activation := part(layer, family.activation))
    if (kind.__module__, kind.__name__) not in SILU:
        return f"its activation is {kind.__name__}, not SiLU"
    source = sys.modules[type(part(layer, family.attention)).__module__]
    return (
        around_every_linear()
        or in_part(family.activation, activation)
        or patched_function(F, "silu")
        or patched_function(source, *ROTATION)
        or next(filter(None, (in_projection(p, part(layer, p)) for p in family.linears)), "")
    )


def in_loss(model: PreTrainedModel) -> str:
    """Between a language model's last hidden states and its loss."""
    from transformers.loss import loss_utils

    if not is_original(model.loss_function, loss_utils.__name__, "ForCausalLMLoss"):
        return "it has a loss function of its own"
    for head in head_layers(model):
        # FSDP's hooks take any output. Others may expect the logits, as a soft cap does.
        hooks = head._forward_hooks or head._backward_hooks or head._backward_pre_hooks
        if (hooks and not is_sharded(head)) or has_own_forward(head):
            return "its head has a hook, or a forward of its own"
    if model._forward_hooks and not is_sharded(model):
        return "it has a hook, which may read them"
    return (
        around_every_linear()
        or patched_function(loss_utils, "fixed_cross_entropy")
        or patched_function(F, "cross_entropy")
    )

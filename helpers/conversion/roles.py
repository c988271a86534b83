"""What a linear layer is for. Heads, routers and adapters are the ones that FP8 harms."""

import re
from collections.abc import Mapping

from torch import nn

from helpers.conversion.linears import conv1d_class

HEAD_NAMES = ("lm_head", "head", "classifier", "score", "qa_outputs", "mlp_head")
STACKS = (nn.ModuleList, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
GATE = "gat(?:e|ing|ing_network)"
CONVOLUTIONS = nn.modules.conv._ConvNd
# What peft, torch.compile and checkpoint_wrapper add to the name of a module that they wrap.
WRAPPERS = r"\.(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod|_\w+_wrapped_module)"


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or conv1d_class(module) is not None


def is_adapter(name: str) -> bool:
    return bool(re.search(r"(^|\.)lora_?(a|b|up|down)(\.|$)", name.lower()))


def heads(model: nn.Module, layers: Mapping[str, nn.Module]) -> list[str]:
    """What transformers calls a head, and what is named like one; or else the last layer."""
    own = {name: re.sub(WRAPPERS, "", name) for name in layers if not is_adapter(name)}
    found = set()
    for path, module in model.named_modules():
        declared = getattr(module, "get_output_embeddings", lambda: None)()
        if isinstance(declared, nn.Module):
            found |= {own[name] for name in own if layers[name] in set(declared.modules())}
        holder, _, part = path.rpartition(".")
        one_of_several = re.search(r"(^|[._])heads$", holder) and not in_a_block(model, holder)
        if part in HEAD_NAMES or one_of_several:
            found |= {*[own[name] for name in own if f"{name}.".startswith(f"{path}.")][-1:]}
    if not found and len(set(own.values())) > 1:
        last = [list(own)[-1], *(name for name in own if own[name].split(".")[-1] == "output")]
        found = {own[name] for name in last if not in_a_block(model, name)}
    return [name for name in own if own[name] in found]


def in_a_block(model: nn.Module, name: str) -> bool:
    """Whether the layer is part of one of several like modules, as a transformer's layers are."""
    parent = model
    for part in name.split("."):
        child = parent.get_submodule(part)
        twins = sum(type(other) is type(child) for other in parent.children())
        wraps = is_linear(child) or hasattr(child, "base_layer")
        if isinstance(parent, STACKS) or (twins > 1 and not wraps):
            return True
        parent = child
    return False


def is_router(model: nn.Module, name: str, outputs: int) -> bool:
    """Whether it is named as a router, or has one output for each of the experts beside it."""
    own = re.sub(f"({WRAPPERS})+$", "", name)
    path, _, part = own.rpartition(".")
    if re.search(rf"router[^.]*(\.[^.]+)?$|(^|\.){GATE}\.", own.lower()):
        return True
    if re.fullmatch(GATE, part):  # SwiGLU has a gate too, but with a twin of the same shape
        linears = [m for m in model.get_submodule(path).modules() if isinstance(m, nn.Linear)]
        shapes = [(m.in_features, m.out_features) for m in linears]
        inputs = getattr(model.get_submodule(name), "in_features", 0)
        if outputs < inputs and shapes.count((inputs, outputs)) == 1:
            return True
    outer, _, holder = path.rpartition(".")  # it may lie in a module of its own
    places = [(path, part), *([(outer, holder)] if holder and "expert" not in holder else [])]
    return any(outputs in expert_counts(model.get_submodule(at), own) for at, own in places)


def expert_counts(module: nn.Module, besides: str) -> set[int]:
    """Experts are a list of modules, or the first axis of a 3-D weight."""
    counts = {len(weight) for weight in module.parameters(recurse=False) if weight.dim() == 3}
    for name, child in module.named_children():
        if name in (besides, "layers", "blocks", "h") or isinstance(child, CONVOLUTIONS):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            counts.add(len(child))
        elif "expert" in name:
            counts |= expert_counts(child, besides="")
    return counts - {1}

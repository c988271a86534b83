"""Under torchrun: a converted Llama under DDP and FSDP2, against the same model unwrapped."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from llama_checks import fused, loss_and_grads, small, tokens, with_lora, worst
from order_checks import STEPS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import helpers
from helpers.analysis.measure import relative_error
from helpers.errors import SettingError
from helpers.hardware.machine import default_device
from helpers.hub import enable_checkpointing
from helpers.training.distributed import process_group

WAYS = ["full", "checkpointed", "lora", "stored"]
CASES = [f"{wrapper} {way}" for wrapper in ("ddp", "fsdp") for way in WAYS]
if torch.__version__ < "2.14":  # FSDP2 in torch 2.11 cannot shard a parameter of plain bytes
    CASES.remove("fsdp stored")
ORDERS = ["convert ddp", "ddp convert", "peft convert checkpoint fsdp", "convert layers fsdp"]


def build(way, device):
    plain = small("qwen2" if way == "full" else "qwen3", device)  # a tied head, and a free one
    model = with_lora(plain) if way in ("lora", "stored") else plain
    model = fused(model, keep_head="logits", store_frozen=way == "stored")
    if way == "checkpointed":
        enable_checkpointing(model)
    return model


def shard(model, device, role="DecoderLayer"):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__.endswith(role):
            fully_shard(module, mesh=mesh)
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        fully_shard(model.get_output_embeddings(), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gradient_error(case, device):
    """In the second step, which needs the first step's update to have reached every rank."""
    wrapper, way = case.split()
    alone, model, ids = build(way, device), build(way, device), tokens(device, (4, 32))
    model = shard(model, device) if wrapper == "fsdp" else DistributedDataParallel(model)
    results = []
    for each, rows in (model, ids[dist.get_rank() :: dist.get_world_size()]), (alone, ids):
        loss_and_grads(each, rows)
        with torch.no_grad():
            for weight in each.parameters():
                if weight.requires_grad:
                    weight.mul_(1.25)
        grads = loss_and_grads(each, rows)[1].items()
        whole = {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in grads}
        results.append({name.removeprefix("module."): grad for name, grad in whole.items()})
    return worst(*results)


def order_error(order, fuse, device):
    """Against the mean of the gradients that each rank's own rows give without a wrapper."""
    rows = tokens(device, (4, 32))[dist.get_rank() :: dist.get_world_size()]
    steps = STEPS | {"ddp": DistributedDataParallel, "fsdp": lambda model: shard(model, device)}
    steps["convert"] = lambda model: helpers.convert(model, fuse=fuse)[0]
    results = []
    for names in order.split(), [name for name in ("peft", "convert") if name in order]:
        model = small(device=device, num_hidden_layers=1)
        for name in names:
            model = steps[name](model)
        grads = loss_and_grads(model, rows)[1].values()
        results.append(torch.cat([getattr(g, "full_tensor", g.clone)().flatten() for g in grads]))
    dist.all_reduce(results[1])
    return relative_error(results[0], results[1] / dist.get_world_size())


def refusal(call):
    try:
        call()
    except SettingError as error:
        return str(error)


if __name__ == "__main__":
    with process_group():
        device = default_device()
        found = {case: gradient_error(case, device) for case in CASES}
        found["orders"] = {f"{o} {f}": order_error(o, f, device) for o in ORDERS for f in (0, 1)}
        with pytest.warns(UserWarning, match="Convert, then fully_shard"):
            found["linears"] = str(helpers.convert(shard(small(device=device), device))[1])
        sharded, by_parts = shard(build("full", device), device), build("full", device)
        found["again"] = refusal(lambda: helpers.convert(sharded, "fp32"))
        found["parts"] = refusal(lambda: shard(by_parts, device, "MLP")(tokens(device)))
        found["late"] = str(helpers.convert(shard(small(device=device), device), fuse=True)[1])
        if dist.get_rank() == 0:
            Path(sys.argv[1]).write_text(json.dumps(found))

"""The training graphs on a CPU, where a tape of PyTorch's operators stands in for a CUDA graph."""

import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from graph_checks import GraphChecks
from llama_checks import FAMILIES, fused, loss_and_grads, padded, small, tokens, with_lora, worst
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers.conversion import packing
from helpers.llama import attention, call, training_graphs


class Tape(TorchDispatchMode):
    """Like a graph, each replay reads and writes the same tensors, and runs none of our code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if not (op.is_view or "empty" in op.name() or "set_" in op.name()):
            self.calls.append((op, args, kwargs or {}, out))
        return out

    def replay(self):
        for op, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                old.data.copy_(new)


@contextmanager
def capture():
    with Tape() as tape:
        yield tape


def masked_attention(q, k, v, starts, longest, scale, window):
    places = torch.arange(len(q))
    sequence, back = (places[:, None] >= starts).sum(1), places[:, None] - places
    mask = (sequence[:, None] == sequence) & (back >= 0) & (back < min(window or longest, longest))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    pool = SimpleNamespace(turn=nullcontext, capture=capture, most_tokens=0)
    monkeypatch.setattr(training_graphs, "pool_of", lambda device: pool)
    monkeypatch.setattr(training_graphs, "place_of", torch.Tensor.detach)
    monkeypatch.setattr(training_graphs, "SHARED", {})
    monkeypatch.setattr(training_graphs, "DTYPES", {"e4m3": torch.float32})
    monkeypatch.setattr(attention, "flash_varlen", masked_attention)
    for module, name in (attention, "has_flash"), (call, "has_flash"), (packing, "has_graphs"):
        monkeypatch.setattr(module, name, lambda *_: True)


@pytest.mark.usefixtures("no_rounding")
class TestGraphs(GraphChecks):
    pass


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_filler_changes_nothing_in_the_plain_model_s_step(family, side, no_rounding):
    plain = small(family, use_cache=False)
    (loss, grads), (exact, expected) = (
        loss_and_grads(model, **padded(side=side)) for model in (fused(plain), plain)
    )
    assert loss == pytest.approx(exact, rel=1e-6) and worst(grads, expected) < 1e-4


def test_regular_batches_of_the_same_size_are_told_apart(no_rounding):
    model = fused(plain := small(use_cache=False))
    for shape in (16, 128), (8, 256):
        grads = [loss_and_grads(each, tokens(shape=shape))[1] for each in (model, plain)]
        assert worst(*grads) < 1e-4


def test_a_bucket_holds_its_sequences_and_there_are_few():
    random.seed(0)
    found = set()
    for _ in range(2000):
        lengths = [random.randint(1, 1024) for _ in range(4)]
        filler, sizes, longest = training_graphs.bucket(lengths)
        assert [size for size in sizes[1:] if size] == lengths and max(sizes) <= longest
        assert sizes[0] == filler < max(128, sum(lengths) / 4)
        found.add((sum(sizes), len(sizes), longest))
    assert len(found) <= 20


@pytest.mark.parametrize("lora", [False, True])
def test_a_layer_with_work_enough_has_no_graphs(lora, monkeypatch):
    model = small(use_cache=False)
    model = fused(with_lora(model) if lora else model)
    layer = model.get_decoder().layers[0]
    weights = sum(weight.numel() for weight in layer.parameters())
    monkeypatch.setattr(training_graphs, "MOST_WORK", 100 * weights)
    for length, replays in (101, False), (100, True):
        loss_and_grads(model, tokens(shape=(1, length)))
        assert (layer in training_graphs.USERS) == replays


def test_large_and_small_tensors_of_any_dtype_are_copied_alike(monkeypatch):
    monkeypatch.setattr(training_graphs, "LARGE", 64)
    generator = torch.Generator().manual_seed(0)
    sources = [
        torch.randint(1, 100, (size,), generator=generator).to(dtype)
        for size in (0, 15, 16, 31, 32, 500)
        for dtype in (torch.int32, torch.bfloat16)
    ]
    targets = [*map(torch.zeros_like, sources)]
    training_graphs.copy_each(targets, sources)
    assert all(map(torch.equal, targets, sources))

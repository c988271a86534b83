"""The benchmark's run under `Trainer`, on a tiny Llama."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import helpers
from helpers.benchmark import llama, trainer
from helpers.benchmark.cases import SEQUENCES, TRAINER_SIZES, Case
from helpers.benchmark.gradients import largest_error

SHAPE = {"width": 32, "hidden": 48, "layers": 1, "heads": 2, "kv_heads": 1, "vocabulary": 64}


def test_the_chats_have_the_stated_lengths():
    chats = trainer.random_chats(TRAINER_SIZES["trainer-1b"], 4000, seed=0)
    lengths = np.array([len(chat["input_ids"]) for chat in chats])
    assert np.median(lengths) == pytest.approx(400, rel=0.03)
    assert np.quantile(lengths, 0.16) == pytest.approx(400 * np.exp(-0.6), rel=0.04)
    assert lengths.min() >= 32 and lengths.max() == 1024


def test_padding_has_no_label_and_no_attention():
    batch = trainer.padded([torch.tensor([0, 5, 6]), torch.tensor([7])], 4)
    assert batch["labels"].tolist() == [[0, 5, 6, -100], [7, -100, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("name", ["trainer-1b", "trainer-8b-lora"])
def test_padded_and_padding_free_runs_take_the_reference_s_first_step(name, monkeypatch):
    device, make = helpers.detect().device, llama.random_llama
    monkeypatch.setattr(llama, "random_llama", lambda size: make(size, device))
    monkeypatch.setattr(trainer, "MEDIAN", 60)
    monkeypatch.setattr(trainer, "SHORTEST", 2)
    size = replace(TRAINER_SIZES[name], **SHAPE)
    exact, chats = trainer.exact_gradients(size, 1), trainer.random_chats(size, 3 * SEQUENCES, 0)
    for case in Case("bf16"), Case("bf16", padding_free=True):
        found = trainer.train(llama.build(size, Case("bf16", chunked=False))[0], size, case, 3)
        assert 0 < largest_error(found["gradients"], exact) < 0.05
        assert len(found["tokens"]) == len(found["losses"]) == len(found["ms"]) + 1 == 3
        assert sum(found["tokens"]) == sum(len(chat["input_ids"]) for chat in chats)


@pytest.mark.parametrize(("recompute", "kept"), [(False, 3), (True, 2)])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False)  # puts it back
def test_with_lora_the_recomputing_rival_keeps_only_gate_and_up(recompute, kept, monkeypatch):
    make, saved = llama.random_llama, {}
    monkeypatch.setattr(llama, "random_llama", lambda size: make(size, "cpu"))
    size = replace(TRAINER_SIZES["trainer-8b-lora"], **SHAPE)
    case = Case("bf16", compile=True, recompute=recompute, chunked=False)
    model = llama.build(size, case, "aot_eager_decomp_partition")[0]

    def pack(x):
        saved[x.data_ptr()] = x
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.autocast("cpu"):
        model(input_ids=torch.randint(size.vocabulary, (3, 7)))
    assert sum(x.numel() == 21 * size.hidden for x in saved.values()) == kept

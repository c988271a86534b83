"""A layer that replays from CUDA graphs gives exactly what its launches give."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from llama_checks import FAMILIES, fused, mixed, padded, small, tokens, with_lora, worst
from peft import LoraConfig
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from helpers.hub import enable_checkpointing
from helpers.llama import call, training_graphs
from helpers.llama.training_graphs import USERS


@contextmanager
def launched():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, "has_flash", lambda *_: False)
        yield


class GraphChecks:
    """Sequences are short here: in longer ones, flash attention's sums have no fixed order."""

    device = "cpu"

    def loss(self, model, seed, shape=(3, 37)):
        ids = tokens(self.device, shape, seed)
        lengths = torch.randint(2, shape[1], (shape[0], 1), generator=torch.manual_seed(seed))
        mask = (torch.arange(shape[1]) < lengths).to(self.device)
        with mixed(self.device):
            return model(ids, mask.long(), labels=ids.masked_fill(~mask, -100)).loss

    def assert_as_launched(self, model, work):
        def results():
            model.zero_grad()
            work()
            return {name: w.grad for name, w in model.named_parameters() if w.requires_grad}

        with launched():
            expected = results()
        assert model.get_decoder().layers[0] not in USERS
        assert worst(results(), expected) < 1e-6
        assert all(USERS[layer][-1] for layer in model.get_decoder().layers)

    def accumulate(self, model):
        for seed, shape in enumerate([(3, 37), (3, 37), (8, 60), (1, 9), (3, 37)]):
            self.loss(model, seed, shape).backward()

    @pytest.mark.parametrize("family", FAMILIES)
    def test_batches_of_several_sizes(self, family):
        model = fused(small(family, self.device, use_cache=False))
        self.assert_as_launched(model, lambda: self.accumulate(model))

    @pytest.mark.parametrize("store_frozen", [False, True])
    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"lora_dropout": 0.3},
            {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
            {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 5}, "bias": "all"},
        ],
    )
    def test_lora(self, settings, store_frozen):
        plain = with_lora(small("qwen2", self.device, use_cache=False), **settings)
        model = fused(plain, store_frozen=store_frozen)
        self.assert_as_launched(model, lambda: self.accumulate(model))

    def test_layers_that_differ_only_in_a_setting_or_in_what_trains(self):
        model = fused(small(device=self.device, use_cache=False, num_hidden_layers=5))
        layers = model.model.layers
        layers[1].input_layernorm.variance_epsilon, layers[2].self_attn.scaling = 0.1, 0.7
        layers[3].mlp.gate_proj.requires_grad_(False)
        layers[4].mlp.requires_grad_(False)
        self.assert_as_launched(model, lambda: self.accumulate(model))

    @pytest.mark.parametrize("reentrant", [None, False, True])
    def test_several_forward_passes_before_two_backward_passes(self, reentrant):
        model = fused(with_lora(small(device=self.device, use_cache=False), lora_dropout=0.3))
        if reentrant is not None:
            enable_checkpointing(model, reentrant=reentrant)
            model.enable_input_require_grads()

        def work():
            loss = self.loss(model, 0) - self.loss(model, 1) + self.loss(model, 2, (8, 60))
            loss.backward(retain_graph=True)
            loss.backward()

        self.assert_as_launched(model, work)

    def test_a_weight_that_changes_behind_its_back_is_seen_at_once(self):
        model = fused(small(device=self.device, use_cache=False))

        def work():
            for _ in range(2):
                self.loss(model, 0).backward()
                for weight in model.model.layers[1].parameters():
                    weight.data = -weight.data

        self.assert_as_launched(model, work)

    def test_a_weight_that_changes_before_backward_is_refused(self):
        model = fused(small(device=self.device, use_cache=False))
        loss = self.loss(model, 0)
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_all_layers_share_a_pair_of_graphs_and_lengths_share_a_size(self):
        model = fused(small(device=self.device, use_cache=False, rms_norm_eps=3e-6))
        for seed in range(4):
            self.loss(model, seed).backward()
        with mixed(self.device):
            model((inputs := padded(self.device)).pop("ids"), **inputs)
        (first,), (second,) = (USERS[layer] for layer in model.model.layers)
        assert first is second and len(first) == 1

    def test_deterministic_mode_does_not_erase_the_inputs(self):
        model = fused(small(device=self.device, use_cache=False))
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            self.assert_as_launched(model, lambda: self.accumulate(model))
            assert torch.utils.deterministic.fill_uninitialized_memory
        finally:
            torch.use_deterministic_algorithms(False)

    def test_selective_checkpointing_never_sees_a_capture(self):
        model, aten = fused(small(device=self.device, use_cache=False)), torch.ops.aten
        saved = aten._flash_attention_forward, aten._scaled_dot_product_flash_attention_for_cpu
        keep = partial(create_selective_checkpoint_contexts, [op.default for op in saved])

        def work():  # the longer batch drops the first one's graphs, before they run again
            options = {"use_reentrant": False, "context_fn": keep}
            shapes = (3, 37), (60, 60)
            sum(checkpoint(self.loss, model, 0, shape, **options) for shape in shapes).backward()

        self.assert_as_launched(model, work)

    def test_a_longer_batch_drops_all_graphs_and_a_switch_of_adapters_drops_none(self):
        settings = {"target_modules": ["v_proj"], "layers_to_transform": [1]}
        plain = with_lora(small(device=self.device, use_cache=False), **settings)
        plain.add_adapter("other", LoraConfig(r=4, target_modules=["q_proj"]))
        model, found = fused(plain), []
        training_graphs.drop_graphs(model.device)
        for shape in (3, 37), (3, 37), (60, 60):
            for name in "default", "other":
                model.set_adapter(name)
                self.loss(model, 0, shape).backward()
            used = (steps for layer in model.get_decoder().layers for steps in USERS[layer])
            found.append({step for steps in used for step in steps.values()})
        assert len(found[0]) == 3 and found[0] == found[1] and not found[1] & found[2]
        assert not any(layer in USERS for layer in model.cpu().get_decoder().layers)

"""Small Llamas, and the checks of `convert(fuse=True)` that hold on every device."""

import copy
import io
import json
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from run_checks import LOOPBACK, ROOT, output_of, torchrun
from torch.nn.attention import SDPBackend, sdpa_kernel

import helpers
from helpers.analysis.measure import relative_error, saved_tensors
from helpers.hub import enable_checkpointing
from helpers.llama.projection import Projection
from helpers.llama.training_graphs import drop_graphs

NO_SPECIAL_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
LOCAL_THEN_GLOBAL = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONG_QUERIES = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0}
LONG_QUERIES |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.2}
FAMILIES = {
    "llama": (hf.LlamaConfig, {}),
    "llama with biases": (hf.LlamaConfig, {"attention_bias": True, "mlp_bias": True}),
    "mistral": (hf.MistralConfig, {"sliding_window": 5}),
    "qwen2": (hf.Qwen2Config, {"tie_word_embeddings": True}),
    "qwen3": (hf.Qwen3Config, {"head_dim": 32}),
    "smollm3": (hf.SmolLM3Config, {"no_rope_layer_interval": 2} | NO_SPECIAL_TOKENS),
    "granite": (
        hf.GraniteConfig,
        {"residual_multiplier": 0.4, "attention_multiplier": 0.15, "attention_bias": True}
        | {"embedding_multiplier": 2.0, "logits_scaling": 3.0, "tie_word_embeddings": True},
    ),
    "ministral": (hf.MinistralConfig, {"head_dim": 16} | LOCAL_THEN_GLOBAL),
    "ministral3": (
        hf.Ministral3Config,
        {"head_dim": 16, "max_position_embeddings": 256, "rope_parameters": LONG_QUERIES},
    ),
    "phi3": (hf.Phi3Config, {"partial_rotary_factor": 0.75} | NO_SPECIAL_TOKENS),
    "gemma3": (
        hf.Gemma3TextConfig,
        {"head_dim": 32, "query_pre_attn_scalar": 64} | LOCAL_THEN_GLOBAL,
    ),
}
SHAPE = {"vocab_size": 272, "hidden_size": 96, "intermediate_size": 176, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2}


def config_of(family, **changes):
    config, settings = FAMILIES[family]
    return config(**copy.deepcopy(SHAPE | HEADS | {"initializer_range": 0.05} | settings | changes))


def small(family="llama", device="cpu", **changes):
    return built(hf.AutoModelForCausalLM, config_of(family, **changes), device)


def built(kind, config, device):
    """Its norms and biases are random too, so that leaving one out would show."""
    torch.manual_seed(0)
    model = kind.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(0.3 * torch.randn_like(weight))
            elif not weight.any():  # Gemma's projector, which would hide the image
                weight.normal_(std=0.05)
    return model.to(device).train()


TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
CLIP, SIGLIP = ({"model_type": f"{name}_vision_model"} for name in ("clip", "siglip"))
PIXTRAL, TILES = {"model_type": "pixtral", "head_dim": 16}, {"image_grid_pinpoints": [[16, 16]]}
IMAGE = 271  # the token that stands for a part of an image
# The config, its decoder, its tower, its other settings, and the tokens that an image becomes.
VISION = {
    "gemma3": (hf.Gemma3Config, "gemma3", {}, {"mm_tokens_per_image": 4}, 4),
    "mistral3": (hf.Mistral3Config, "ministral3", PIXTRAL, {}, 4),
    "llava": (hf.LlavaConfig, "llama", CLIP, {}, 16),
    "llava_next": (hf.LlavaNextConfig, "granite", CLIP, TILES, 36),
    "llava_onevision": (hf.LlavaOnevisionConfig, "qwen2", SIGLIP, TILES, 36),
    "idefics3": (hf.Idefics3Config, "llama", {}, {"pad_token_id": 0}, 4),
    "smolvlm": (hf.SmolVLMConfig, "llama", {}, {"pad_token_id": 0}, 4),
}


def small_vision(name, device="cpu", text=None):
    config, family, tower, settings, _ = VISION[name]
    text = text or config_of(family)
    token = "image_token_id" if name in ("idefics3", "smolvlm") else "image_token_index"
    settings = settings | {token: IMAGE, "tie_word_embeddings": text.tie_word_embeddings}
    config = config(text_config=text, vision_config=TOWER | tower, **settings)
    return built(hf.AutoModelForImageTextToText, config, device)


def with_images(name, device="cpu"):
    """Token ids and the other inputs, for three texts that each begin with an image."""
    ids = tokens(shape=(3, 64)) % IMAGE
    ids[:, 1 : 1 + VISION[name][-1]] = IMAGE
    crops = {"llava_next": [2], "llava_onevision": [2], "idefics3": [1], "smolvlm": [1]}
    shape = 3, *crops.get(name, []), 3, 16, 16
    inputs = {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    inputs["attention_mask"] = (torch.arange(64) < torch.tensor([[64], [55], [48]])).long()
    inputs["labels"] = ids.masked_fill(ids == IMAGE, -100)  # padding is the model's to leave out
    if name in ("mistral3", "llava_next", "llava_onevision"):
        inputs["image_sizes"] = torch.full((3, 2), 16)
    if name == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    return ids.to(device), {key: value.to(device) for key, value in inputs.items()}


def with_lora(model, **settings):
    import peft

    torch.manual_seed(1)
    settings = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def fused(model, *args, **options):
    return helpers.convert(copy.deepcopy(model), *args, fuse=True, **options)[0]


def tokens(device="cpu", shape=(3, 37), seed=0):
    return torch.randint(272, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def padded(device="cpu", side="right"):
    """Arguments for `loss_and_grads`: three sequences, of 37, 20 and 9 tokens."""
    ids, mask = tokens(), torch.arange(37) < torch.tensor([[37], [20], [9]])
    mask = mask.flip(1) if side == "left" else mask
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    inputs = {"ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {name: value.to(device) for name, value in inputs.items()}


@contextmanager
def tokens_multiplied():
    """Gives a list, which gets the number of tokens in each forward matmul of a fused layer."""
    counts, output = [], Projection.output
    with pytest.MonkeyPatch.context() as patch:
        counted = lambda s, x, *a: counts.append(len(x.rows.data)) or output(s, x, *a)  # noqa: E731
        patch.setattr(Projection, "output", counted)
        yield counts


def mixed(device):
    """A GPU's usual way to train. A CPU is too slow in BF16."""
    return torch.autocast("cuda", torch.bfloat16) if device == "cuda" else nullcontext()


def loss_and_grads(model, ids, **inputs):
    model.zero_grad()
    with mixed(ids.device.type):
        loss = model(input_ids=ids, **{"labels": ids} | inputs).loss
    loss.backward()
    return loss.item(), {n: w.grad for n, w in model.named_parameters() if w.requires_grad}


def worst(grads, expected):
    assert grads.keys() == expected.keys()
    unused = {name for name in grads if expected[name] is None}  # as a tower's last layer may be
    assert unused == {name for name in grads if grads[name] is None}
    grads = {name: grads[name] for name in grads if name not in unused}
    # A key's bias moves all of a query's scores nearly alike, so its gradient is mostly noise.
    return max(relative_error(grads[n], expected[n]) for n in grads if "k_proj.bias" not in n)


def assert_follows(model, plain, ids, **inputs):
    """A gradient passes a dozen FP8 roundings of 3% to 7% each. A fault costs 50% or more."""
    loss, grads = loss_and_grads(model, ids, **inputs)
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN can give NaN for padding that attends to nothing
        exact, expected = loss_and_grads(plain, ids, **inputs)
    assert loss == pytest.approx(exact, rel=3e-3)
    # The worst gradient is 0.18 off on average over batches, or 0.25 behind norms of Q and K.
    assert worst(grads, expected) < 0.35


class FusedChecks:
    device = "cpu"

    @pytest.mark.parametrize("family", FAMILIES)
    @pytest.mark.parametrize("keep_head", [True, "logits", False])
    def test_the_first_step_has_the_plain_model_s_gradients(self, family, keep_head):
        plain = small(family, self.device)
        model, report = helpers.convert(copy.deepcopy(plain), fuse=True, keep_head=keep_head)
        assert report.fused == ["model.layers.0", "model.layers.1"] and not report.unfused
        assert ("lm_head" in report.left) == (keep_head is True)
        assert report.engine == ("fused" if self.device == "cuda" else "emulated")
        assert_follows(model, plain, tokens(self.device))

    @pytest.mark.parametrize("name", VISION)
    def test_a_vision_model_fuses_its_decoder_and_leaves_its_tower(self, name):
        plain, (ids, inputs) = small_vision(name, self.device), with_images(name, self.device)
        model, report = helpers.convert(copy.deepcopy(plain), fuse=True)
        if name == "smolvlm":  # in transformers 5.17, the plain one fails under autocast
            plain.model.connector.register_forward_hook(lambda _, __, out: out.float())
        decoder = "model.text_model" if name in ("idefics3", "smolvlm") else "model.language_model"
        assert report.fused == [f"{decoder}.layers.0", f"{decoder}.layers.1"]
        assert all(each.startswith((decoder, "lm_head")) for each in report.converted)
        tower = [why for each, why in report.left.items() if each.endswith(("q_proj", "fc1"))]
        assert tower and all("vision tower" in why for why in tower)
        assert model(ids, **inputs).logits is None
        # A dozen tokens give a tower's small tensors too few terms, so it is judged as a whole.
        with sdpa_kernel(SDPBackend.MATH):
            both = [loss_and_grads(each, ids, **inputs)[1] for each in (model, plain)]
        seen = [n for n, grad in both[1].items() if "vision" in n and grad is not None]
        assert relative_error(*(torch.cat([g[n].flatten() for n in seen]) for g in both)) < 0.3
        for each in model, plain:
            for path in seen:
                each.get_parameter(path).requires_grad_(False)
        assert_follows(model, plain, ids, **inputs)

    @pytest.mark.parametrize("name", VISION)
    def test_a_vision_model_that_loads_in_bf16_runs_with_its_masters(self, name):
        plain, (ids, inputs) = small_vision(name, self.device), with_images(name, self.device)
        loss = fused(copy.deepcopy(plain).bfloat16())(ids, **inputs).loss
        assert loss.item() == pytest.approx(plain(ids, **inputs).loss.item(), rel=0.01)

    @pytest.mark.parametrize("family", ["smollm3", "granite", "ministral3", "phi3", "gemma3"])
    def test_lora_on_stored_weights_is_checkpointed_pickled_merged_and_undone(self, family):
        plain, ids = with_lora(small(family, self.device)), tokens(self.device)
        torch.save(fused(plain, store_frozen=True), file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        enable_checkpointing(model)
        assert_follows(model, plain, ids)
        undone = helpers.convert(copy.deepcopy(model), "fp32")[0].eval()
        merged = helpers.convert(model.merge_and_unload(), "fp32")[0].eval()
        with torch.no_grad():
            assert torch.equal(undone(ids).logits, expected := plain.eval()(ids).logits)
            assert relative_error(merged(ids).logits, expected) < 1e-4

    @pytest.mark.parametrize("family", ["qwen2", "granite", "gemma3"])
    def test_a_tied_embedding_gets_both_gradients_in_one_table(self, family):
        plain, ids = small(family, self.device, pad_token_id=3), tokens(self.device) % 7
        model = fused(plain, keep="model.layers", keep_head=True)  # only the loss differs
        model(ids, labels=ids).loss.backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
            model(ids, labels=ids).loss.backward()
        (2 * plain(ids, labels=ids).loss).backward()
        torch.testing.assert_close(model.lm_head.weight.grad, plain.lm_head.weight.grad)
        assert "aten::embedding_dense_backward" not in {event.name for event in seen.events()}

    @pytest.mark.parametrize("factor", [1e-12, 1e12])
    def test_gradients_of_any_size_survive_the_first_step(self, factor):
        model, ids = fused(small(device=self.device), keep_head=False), tokens(self.device)
        _, expected = loss_and_grads(model, ids, num_items_in_batch=1)
        model.zero_grad()
        with mixed(self.device):
            (model(ids, labels=ids, num_items_in_batch=1).loss * factor).backward()
        grads = {name: weight.grad / factor for name, weight in model.named_parameters()}
        assert worst(grads, expected) < 0.25

    @pytest.mark.parametrize("shape", [(1, 2), (1, 17), (5, 16), (2, 131)])
    def test_any_length_at_a_width_of_576(self, shape):
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 1}
        plain = small(device=self.device, hidden_size=576, initializer_range=0.02, **heads)
        (loss, grads), (exact, expected) = (
            loss_and_grads(model, tokens(self.device, shape)) for model in (fused(plain), plain)
        )
        assert loss == pytest.approx(exact, rel=0.02)
        if shape == (1, 2):  # one token attends only to itself: Q and K have no gradient
            grads, expected = ({n: g[n] for n in g if "mlp" in n} for g in (grads, expected))
        assert worst(grads, expected) < 0.25

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("family", ["llama", "granite"])
    def test_weights_in_16_bits_need_no_autocast(self, family, dtype):
        plain, ids = small(family, self.device), tokens(self.device)
        model = fused(plain).to(dtype)
        (256 * model(ids, labels=ids).loss).backward()
        grads = {name: weight.grad.float() / 256 for name, weight in model.named_parameters()}
        assert worst(grads, loss_and_grads(plain, ids)[1]) < 0.25

    @pytest.mark.parametrize("attention", ["sdpa", "eager"])
    @pytest.mark.parametrize("side", ["left", "right"])
    def test_padded_batches(self, side, attention):
        plain = small(device=self.device)
        plain.set_attn_implementation(attention)
        assert_follows(fused(plain), plain, **padded(self.device, side))

    @pytest.mark.parametrize("family", FAMILIES)
    def test_padding_is_left_out_of_the_matmuls(self, family):
        plain, inputs = small(family, self.device, use_cache=False), padded(self.device)
        drop_graphs(plain.device)  # an earlier test's graphs would replay without being counted
        with tokens_multiplied() as counts:
            assert_follows(fused(plain), plain, **inputs)
        assert set(counts) == {37 + 20 + 9 if self.device == "cpu" else 128}  # a graph's size

    def test_a_padding_free_batch_and_a_padded_one_give_the_same_step(self):
        model, inputs = fused(small("mistral", self.device, use_cache=False)), padded(self.device)
        rows = [row[:length] for row, length in zip(inputs["ids"], (37, 20, 9), strict=True)]
        flat = hf.DataCollatorWithFlattening()([{"input_ids": row.tolist()} for row in rows])
        flat = {name: value.to(self.device) for name, value in flat.items()}
        loss, grads = loss_and_grads(model, flat.pop("input_ids"), **flat)
        exact, expected = loss_and_grads(model, **inputs)
        assert loss == exact and worst(grads, expected) < (1e-6 if self.device == "cpu" else 0.05)

    def test_a_weight_that_changes_behind_its_back_is_seen_at_once(self):
        model, ids = fused(small(device=self.device)), tokens(self.device)
        before = loss_and_grads(model, ids)[0]
        model.model.layers[0].mlp.up_proj.weight.data.mul_(-3)
        assert before != loss_and_grads(model, ids)[0] == loss_and_grads(fused(model), ids)[0]

    def test_packed_sequences_do_not_see_each_other(self):
        model, ids = fused(small(device=self.device)).eval(), tokens(self.device, (2, 30))
        lengths = [(10, 20), (17, 13)]
        positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in lengths]).to(ids)
        with torch.no_grad():
            packed = model(ids, position_ids=positions, use_cache=False).logits
            alone, unpacked = model(ids[1:, 17:]).logits[0], model(ids).logits
        assert relative_error(packed[1, 17:], alone) < 0.03
        assert relative_error(unpacked[1, 17:], alone) > 0.3

    def test_a_token_is_untouched_by_later_tokens_and_other_sequences(self):
        model = fused(small(device=self.device)).eval()
        x = torch.randn(2, 16, 96, device=self.device)
        wild = x.clone()
        wild[0, 8:], wild[1] = 1e4 * x[0, 8:], -50 * x[1]
        with torch.no_grad():
            calm, other = (model(inputs_embeds=inputs).logits[0, :8] for inputs in (x, wild))
        assert torch.equal(calm, other)

    @pytest.mark.parametrize("family", [name for name in FAMILIES if "biases" not in name])
    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    def test_generate_with_a_cache_gives_the_logits_of_a_whole_pass(self, family, cache):
        model, prompt = fused(small(family, self.device)).eval(), tokens(self.device, (2, 9))
        options = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
        options |= {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": cache}
        out = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        with torch.no_grad():
            whole = model(out.sequences).logits[:, 8:-1]
        assert relative_error(torch.stack(out.logits, 1), whole) < 0.04

    @pytest.mark.parametrize("keep_head", [True, False])
    def test_accumulating_gradients_equals_one_large_batch(self, keep_head):
        model = fused(small(device=self.device), keep_head=keep_head)
        ids = tokens(self.device, (4, 32))
        labels = ids.masked_fill(ids % 3 == 0, -100)
        whole, expected = loss_and_grads(model, ids, labels=labels)
        model.zero_grad()
        count, total = (labels[:, 1:] != -100).sum(), 0
        for part, targets in zip(ids.split([1, 3]), labels.split([1, 3]), strict=True):
            with mixed(self.device):
                loss = model(part, labels=targets, num_items_in_batch=count).loss
            loss.backward()
            total += loss.item()
        assert total == pytest.approx(whole, rel=1e-3)
        assert worst({n: w.grad for n, w in model.named_parameters()}, expected) < 0.1

    @pytest.mark.parametrize("family", ["llama", "qwen2"])
    def test_a_matmul_adds_to_a_gradient_only_if_no_one_would_see_it(self, family, monkeypatch):
        from helpers.llama import ops_for

        model = fused(small(family, self.device, use_cache=False))
        ops, added = ops_for(model.lm_head.engine, ids := tokens(self.device)), []
        add_matmul, weights = ops.add_matmul, dict(model.named_parameters())
        monkeypatch.setattr(ops, "add_matmul", lambda *a: added.append(add_matmul(*a)))
        once = {name: grad.clone() for name, grad in loss_and_grads(model, ids)[1].items()}

        def loss():
            with mixed(self.device):
                return model(ids, labels=ids).loss

        def has(times):
            return worst({name: w.grad / times for name, w in weights.items()}, once) < 1e-3

        assert not added
        loss().backward()
        assert len(added) == 2 * 7 + 1 and has(2)
        apart = torch.autograd.grad(loss(), [*weights.values()])
        assert worst(dict(zip(weights, apart, strict=True)), once) < 1e-3
        (0 * loss()).backward()
        loss().backward(inputs=[norm := model.model.layers[0].input_layernorm.weight])
        norm.grad -= once["model.layers.0.input_layernorm.weight"]
        assert has(2)
        hooks = [weight.register_hook(lambda grad: 3 * grad) for weight in weights.values()]
        loss().backward()
        assert has(5)
        seen = []
        for hook, weight in zip(hooks, weights.values(), strict=True):
            hook.remove()
            weight.register_post_accumulate_grad_hook(seen.append)
        loss().backward()
        assert has(6) and len(seen) == len(weights)

    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("lora", [False, True])
    def test_activation_checkpointing_changes_no_gradient(self, reentrant, lora):
        plain = small(device=self.device)
        model = fused(with_lora(plain, lora_dropout=0.3) if lora else plain, store_frozen=lora)
        ids, results, sizes = tokens(self.device), [], []
        for _ in range(2):
            torch.manual_seed(0)
            results.append(loss_and_grads(model, ids)[1])
            saved = saved_tensors(lambda: model(ids, labels=ids), model.parameters())
            sizes.append(sum(tensor.bytes for tensor in saved))
            enable_checkpointing(model, reentrant=reentrant)
            model.enable_input_require_grads()
        assert worst(*results) < (1e-6 if self.device == "cpu" else 0.05)
        assert sizes[1] < 0.7 * sizes[0]

    @pytest.mark.parametrize("bad", [torch.inf, torch.nan])
    @pytest.mark.parametrize("place", ["input", "weight", "norm", "gradient"])
    def test_an_overflow_is_not_hidden(self, place, bad):
        model = fused(small(device=self.device), keep_head=False)
        layer, x = model.model.layers[0], torch.randn(2, 16, 96, device=self.device)
        spoiled = {"weight": layer.mlp.up_proj.weight, "norm": layer.input_layernorm.weight}
        grad = torch.ones_like(x)
        (spoiled | {"input": x, "gradient": grad})[place].data.view(-1)[5] = bad
        out = model.model(inputs_embeds=x).last_hidden_state
        out.backward(grad)
        assert out.isfinite().all() == (place == "gradient")
        assert not layer.mlp.down_proj.weight.grad.isfinite().all()

    def test_a_sudden_outlier_is_not_clipped(self):
        plain, ids = small(device=self.device), tokens(self.device)
        model = fused(plain)
        loss_and_grads(model, ids)
        for each in model, plain:
            each.model.layers[0].mlp.up_proj.weight.data[7] *= 3000
        with torch.no_grad():
            got, expected = (
                m(ids, output_hidden_states=True).hidden_states[1] for m in (model, plain)
            )
        assert expected.abs().max() > 30 and relative_error(got, expected) < 0.12

    @pytest.mark.parametrize("store_frozen", [False, True])
    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"target_modules": ["q_proj", "v_proj"]},
            {"use_rslora": True, "rank_pattern": {"up_proj": 4}},
        ],
        ids=["all", "q and v", "mixed ranks"],
    )
    def test_lora_follows_peft(self, settings, store_frozen):
        plain = with_lora(small("qwen2", self.device), **settings)
        model, ids = fused(plain, store_frozen=store_frozen), tokens(self.device)
        assert_follows(model, plain, ids)
        assert all(w.grad is None for w in model.parameters() if not w.requires_grad)
        assert {w.dtype for w in model.parameters() if w.requires_grad} == {torch.float32}
        with torch.no_grad(), model.disable_adapter(), plain.disable_adapter():
            assert relative_error(model(ids).logits, plain(ids).logits) < 0.12

    def test_stored_weights_take_one_byte_and_change_no_result(self):
        plain, ids = with_lora(small(device=self.device)), tokens(self.device)
        cast, stored = fused(plain), fused(plain, store_frozen=True)
        sizes = {w.element_size() for n, w in stored.named_parameters() if "base_layer" in n}
        assert sizes == {1}
        (loss, grads), (exact, expected) = (loss_and_grads(m, ids) for m in (stored, cast))
        assert loss == exact and worst(grads, expected) < (1e-6 if self.device == "cpu" else 0.05)

    @pytest.mark.parametrize("store_frozen", [False, True])
    def test_adapters_save_load_and_merge(self, store_frozen, tmp_path):
        import peft

        plain = with_lora(
            small(device=self.device), target_modules=["q_proj", "down_proj"], lora_alpha=40
        ).eval()
        model, ids = fused(plain, store_frozen=store_frozen), tokens(self.device)
        model.save_pretrained(tmp_path / "adapter")
        loaded = peft.PeftModel.from_pretrained(small(device=self.device), tmp_path / "adapter")
        with torch.no_grad():
            expected = plain(ids).logits
            torch.testing.assert_close(loaded(ids).logits, expected)
            merged = model.merge_and_unload()
            assert relative_error(merged(ids).logits, expected) < 0.15
            merged.save_pretrained(tmp_path / "merged")
            shipped = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(self.device)
            assert relative_error(shipped(ids).logits, expected) < (0.1 if store_frozen else 1e-4)
            assert relative_error(small(device=self.device)(ids).logits, expected) > 0.3

    @pytest.mark.parametrize("lora", [False, True])
    def test_trainer_learns_and_a_resumed_run_goes_on_as_it_would_have(self, lora, tmp_path):
        rows = tokens(shape=(8, 24))
        # No token predicts a row's first label, but Trainer 5.0 would count it in the mean.
        labels = rows.index_fill(1, torch.tensor(0), -100)
        data = [{"input_ids": row, "labels": labels[i], "unused": 0} for i, row in enumerate(rows)]

        def run(**resume):
            plain = small(device=self.device)
            model = fused(with_lora(plain) if lora else plain, store_frozen=lora)
            gpu = self.device == "cuda"
            settings = hf.TrainingArguments(
                tmp_path, max_steps=6, save_steps=3, logging_steps=1, learning_rate=5e-3,
                per_device_train_batch_size=4, gradient_accumulation_steps=2,
                use_cpu=not gpu, bf16=gpu, report_to=[], disable_tqdm=True,
            )  # fmt: skip
            trainer = hf.Trainer(model, settings, train_dataset=data, eval_dataset=data)
            trainer.train(**resume)
            losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
            return [*losses, trainer.evaluate()["eval_loss"]]

        whole, resumed = run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
        plain = small(device=self.device)
        first = loss_and_grads(with_lora(plain) if lora else plain, rows.to(self.device))[0]
        assert whole[0] == pytest.approx(first, rel=3e-3) and whole[-1] < first - 0.3
        assert resumed == pytest.approx(whole, rel=1e-6 if self.device == "cpu" else 5e-3)

    def test_the_chunked_loss_is_exact_and_never_holds_all_logits(self, monkeypatch):
        from helpers.llama import ops_for

        plain, ids = small("qwen2", self.device), tokens(self.device)
        model = fused(plain, keep="model.layers", keep_head=True)  # only the loss differs
        monkeypatch.setattr(ops_for(model.lm_head.engine, ids), "CHUNK", 32)
        labels = ids.masked_fill(ids % 4 == 0, -100)
        for inputs in {}, {"num_items_in_batch": 1000}, {"shift_labels": labels.flip(0)}:
            (loss, grads), (exact, expected) = (
                loss_and_grads(m, ids, labels=labels, **inputs) for m in (model, plain)
            )
            assert loss == pytest.approx(exact, rel=1e-5)
            assert worst(grads, expected) < (1e-4 if self.device == "cpu" else 0.03)
        with torch.profiler.profile(record_shapes=True) as profile:
            out = model(ids, labels=labels)
            out.loss.backward()
        shapes = [shape for event in profile.events() for shape in event.input_shapes]
        assert [32, 272] in shapes and [111, 272] not in shapes and [3, 37, 272] not in shapes
        assert out.logits is None and model(ids).logits.shape == (3, 37, 272)
        evaluated = model.eval()(ids, labels=labels).logits.flatten(0, 1)
        by_hand = F.cross_entropy(evaluated, F.pad(labels[:, 1:], (0, 1), value=-100).flatten())
        assert out.loss.item() == pytest.approx(by_hand.item(), rel=1e-5)

    @pytest.mark.parametrize(
        ("family", "further_norms"), [("llama", 0), ("qwen3", 96 + 32), ("gemma3", 3 * 96 + 32)]
    )
    def test_a_layer_saves_one_byte_for_each_value_outside_attention(self, family, further_norms):
        model = fused(small(family, self.device, intermediate_size=512, head_dim=16).bfloat16())
        x = torch.randn(1, 64, 96, device=self.device).bfloat16().requires_grad_()
        rotary = torch.rand(2, 1, 64, 16, device=self.device).bfloat16().unbind()
        layer = model.model.layers[0]
        saved = saved_tensors(
            lambda: layer(x, position_embeddings=rotary), [*layer.parameters(), *rotary]
        )
        in_fp8 = sum(t.bytes for t in saved if t.dtype == torch.float8_e4m3fn)
        assert in_fp8 == 64 * (2 * 96 + 2 * 512 + further_norms)
        attention = 64 * 2 * (96 + 32 + 32 + 96)  # Q, K, V and the output
        # In FP32: each further norm's rstd, for a head or a token, and Gemma's 1 + weight.
        small_change = {"llama": 0, "qwen3": 64 * 8, "gemma3": 64 * 10 + 4 * 96 + 2 * 16}[family]
        rest = sum(t.bytes for t in saved) - in_fp8 - 4 * small_change
        assert attention < rest < 1.1 * attention

    @pytest.mark.parametrize("lora", [False, True])
    def test_it_can_be_copied_and_pickled(self, lora):
        plain, ids = small(device=self.device), tokens(self.device)
        model = fused(with_lora(plain) if lora else plain, store_frozen=lora, keep_head=False)
        torch.save(model, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for other in copy.deepcopy(model), loaded:
            assert loss_and_grads(other, ids)[0] == loss_and_grads(model, ids)[0]

    def test_a_compiled_model_gives_the_same_loss(self):
        model, ids = fused(small(device=self.device)), tokens(self.device)
        with warnings.catch_warnings(action="ignore"):
            compiled = loss_and_grads(torch.compile(model, backend="eager"), ids)[0]
        assert compiled == loss_and_grads(model, ids)[0]

    @pytest.mark.parametrize("index", [11, 28])
    def test_real_outliers(self, index):
        """SmolLM2's own weights and inputs, against the plain layer and against the twin."""
        from smollm_layers import load_layer

        plain, x, grad, rotary = load_layer(index, self.device)
        peak = []
        with plain.mlp.down_proj.register_forward_pre_hook(lambda _, a: peak.append(a[0].abs())):
            plain(x, position_embeddings=rotary)
        assert peak[0].max() > 10_000 * peak[0].median()

        def results(layer):
            leaf = x.clone().requires_grad_()
            out = layer(leaf, position_embeddings=rotary)
            out.backward(grad)
            matrices = [weight.grad for weight in layer.parameters() if weight.dim() == 2]
            return (out - x)[0].detach(), (leaf.grad - grad)[0, :-1], matrices

        (out, d_x, d_weights), (exact, exact_x, exact_weights) = (
            results(fused(plain)),
            results(plain),
        )
        # Token by token, so that the one with the outlier does not drown the others.
        assert ((out - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.12
        assert ((d_x - exact_x).norm(dim=1) / exact_x.norm(dim=1)).median() < 0.15
        assert max(map(relative_error, d_weights, exact_weights)) < 0.25
        twin, twin_x, twin_weights = results(fused(plain, "fp8", "emulated"))
        assert relative_error(out[1:], twin[1:]) < 0.02 and relative_error(d_x, twin_x) < 0.06
        # Noise of 1e-4 on x moves the twin's own gradients by up to 10%. Q and K differ most.
        q, k, *others = map(relative_error, d_weights, twin_weights)
        assert max(q, k) < 0.12 and max(others) < 0.06

    def test_ddp_and_fsdp2(self, tmp_path):
        """Two ranks on a CPU, and one on a GPU."""
        from llama_ranks import CASES

        script, gpu = ROOT / "tests" / "llama_ranks.py", self.device == "cuda"
        settings = LOOPBACK | {"FP8_COURSE_DEVICE": self.device}
        output_of(*torchrun(1 if gpu else 2), script, tmp_path / "found.json", **settings)
        found = json.loads((tmp_path / "found.json").read_text())
        assert max(found[case] for case in CASES) < 0.05, found
        assert "Convert it, then shard it" in found["again"]
        assert "shard whole layers" in found["parts"]
        assert all("convert before fully_shard" in found[key] for key in ("late", "linears"))
        assert max(found["orders"].values()) < 0.03, found["orders"]

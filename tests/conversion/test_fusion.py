import copy
import gc
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_checks import (
    FAMILIES,
    HEADS,
    SHAPE,
    TOWER,
    VISION,
    FusedChecks,
    assert_follows,
    config_of,
    fused,
    loss_and_grads,
    small,
    small_vision,
    tokens,
    with_images,
    with_lora,
    worst,
)
from torch import nn

import helpers
from helpers.analysis.measure import relative_error
from helpers.conversion.report import LittleFusedWarning
from helpers.engines.fp8_tensors import Forms, RowScales
from helpers.errors import CourseError, SettingError
from helpers.llama import emulated_ops, lora
from helpers.llama.loss import Head, HeadLoss


class TestFused(FusedChecks):
    pass


@pytest.mark.parametrize("family", [*FAMILIES, "lora"])
def test_without_its_roundings_the_twin_is_the_plain_model(no_rounding, family):
    plain = with_lora(small()) if family == "lora" else small(family)
    (loss, grads), (exact, expected) = (
        loss_and_grads(model, tokens()) for model in (fused(plain, keep_head=False), plain)
    )
    assert loss == pytest.approx(exact, rel=1e-6) and worst(grads, expected) < 1e-4


def assert_exact(plain, ids, **inputs):
    model = fused(plain, keep_head=False)
    (loss, grads), (exact, expected) = (loss_and_grads(m, ids, **inputs) for m in (model, plain))
    assert loss == pytest.approx(exact, rel=1e-6) and worst(grads, expected) < 1e-4
    assert all(grad is None or grad.any() for name, grad in grads.items() if "k_proj" not in name)
    return model


@pytest.mark.parametrize("family", ["granite", "phi3", "gemma3"])
def test_without_its_roundings_lora_is_peft_s(no_rounding, family):
    assert_exact(with_lora(small(family)), tokens())


@pytest.mark.parametrize("name", VISION)
def test_without_its_roundings_a_vision_model_is_the_plain_one(no_rounding, name):
    ids, inputs = with_images(name)
    assert_exact(small_vision(name), ids, **inputs, num_items_in_batch=torch.tensor(500))


@pytest.mark.parametrize("family", ["smollm3", "granite", "ministral3", "phi3", "gemma3"])
def test_a_model_that_was_loaded_in_bf16_trains_its_masters_under_autocast(family):
    narrow = small(family).bfloat16()
    assert_follows(fused(narrow), narrow.float(), tokens())


def test_queries_are_scaled_by_each_row_s_own_positions(no_rounding):
    positions = torch.arange(37) + torch.tensor([[0], [40], [100]])
    assert_exact(small("ministral3"), tokens(), position_ids=positions)


def test_each_norm_has_its_own_epsilon(no_rounding):
    plain = small("gemma3")
    for index, norm in enumerate(m for m in plain.modules() if hasattr(m, "eps")):
        norm.eps = 0.02 * (1 + index)
    assert_exact(plain, tokens())


def test_soft_caps_are_applied_just_where_transformers_applies_them(no_rounding):
    caps = {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5}
    plain = small("gemma3", **caps)
    report = helpers.convert(copy.deepcopy(plain), fuse=True)[1]
    assert len(report.fused) == 2 and "final_logit_softcapping" in report.unfused["lm_head"]
    assert assert_exact(plain, tokens())(tokens(), labels=tokens()).logits.abs().max() <= 0.5
    ids, inputs = with_images("gemma3")
    assert_exact(small_vision("gemma3", text=config_of("gemma3", **caps)), ids, **inputs)
    late = fused(small("gemma3"))
    late.config.final_logit_softcapping = 0.5
    with pytest.warns(UserWarning, match="held whole.*soft cap"):
        assert late(tokens(), labels=tokens()).logits.abs().max() <= 0.5


def test_a_vision_model_with_lora_generates_and_is_undone(no_rounding):
    plain, (ids, inputs) = with_lora(small_vision("gemma3")), with_images("gemma3")
    model = helpers.convert(assert_exact(plain, ids, **inputs), fuse=True)[0]  # exact logits
    del inputs["labels"]
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    got, expected = (m.eval().generate(input_ids=ids, **inputs, **options) for m in (model, plain))
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 1e-4
    helpers.convert(helpers.convert(model, fuse=True, store_frozen=True)[0], "fp32")
    assert torch.equal(model(ids, **inputs).logits, plain(ids, **inputs).logits)


def test_a_vision_model_whose_loss_is_not_known_keeps_it():
    config = hf.VipLlavaConfig(text_config=config_of("llama"), vision_config=dict(TOWER))
    model, report = helpers.convert(hf.VipLlavaForConditionalGeneration(config), fuse=True)
    assert len(report.fused) == 2 and "only the loss of Gemma3" in report.unfused["lm_head"]
    assert model(tokens(), labels=tokens()).logits.shape == (3, 37, 272)


def test_a_vision_model_s_warning_names_what_holds_the_most_weights(monkeypatch):
    text = SHAPE | HEADS | {"bos_token_id": 0, "eos_token_id": 0}
    qwen = hf.Qwen2VLConfig(text_config=text, vision_config={"depth": 1, "embed_dim": 32})
    with pytest.warns(LittleFusedWarning, match="only 0% .* not for qwen2_vl"):
        helpers.convert(hf.Qwen2VLForConditionalGeneration(qwen), fuse=True)
    with pytest.warns(LittleFusedWarning, match="only 0% .* not for gemma2. Drop-in"):
        helpers.convert(small_vision("llava", text=hf.Gemma2Config(**text)), fuse=True)
    with pytest.warns(LittleFusedWarning, match="only 0% .* not SiLU"):
        helpers.convert(
            small_vision("llava", text=config_of("llama", hidden_act="relu")), fuse=True
        )
    with warnings.catch_warnings(action="error", category=LittleFusedWarning):
        helpers.convert(small_vision("llava"), fuse=True)
    monkeypatch.setitem(TOWER, "intermediate_size", 4096)
    model = small_vision("llava")
    sizes = [
        sum(m.weight.numel() for m in part.modules() if isinstance(m, nn.Linear | nn.Conv2d))
        for part in (model.model.language_model, model)
    ]
    said = f"only {sizes[0] / sizes[1]:.0%} .*: the vision tower .* of FP8. Read"
    with pytest.warns(LittleFusedWarning, match=said):
        helpers.convert(model, fuse=True)


def test_lora_dropout_has_the_gradient_of_its_own_loss(no_rounding):
    model = fused(with_lora(small(), lora_dropout=0.5))
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def at_same_masks():
        torch.manual_seed(3)
        return loss_and_grads(model, tokens())

    loss, grads = at_same_masks()
    assert loss != loss_and_grads(model, tokens())[0]
    for weight, grad in zip(weights, grads.values(), strict=True):
        weight.data -= 2e-3 * grad
    slope = sum(grad.square().sum().item() for grad in grads.values())
    assert loss - at_same_masks()[0] == pytest.approx(2e-3 * slope, rel=0.03)


@given(st.integers(0, 2**31 - 2), st.sampled_from([0.05, 0.5, 0.9]))
@settings(max_examples=20)
def test_dropout_masks_are_independent_across_adapters_tokens_channels_and_steps(seed, share):
    now, then = (emulated_ops.dropout(torch.ones(256, 256), 2, share, seed + n) for n in (0, 999))
    assert now.mean() == pytest.approx(1 - share, abs=0.006)
    for other in now.roll(1, 0), now.roll(1, 1), now.roll(256, 1), then:
        assert torch.corrcoef(torch.stack([now.flatten(), other.flatten()]))[0, 1].abs() < 0.02


def test_two_adapters_with_their_own_scalings_are_both_applied(no_rounding):
    import peft

    plain = with_lora(small(), target_modules=["q_proj", "v_proj", "down_proj"])
    for name, alpha in ("same", 6), ("other", 50):
        settings = {"lora_alpha": alpha, "init_lora_weights": False}
        plain.add_adapter(name, peft.LoraConfig(r=4, target_modules=["q_proj"], **settings))
    plain.base_model.set_adapter(["default", "same", "other"])
    assert_exact(plain, tokens())


def test_a_loss_that_is_kept_keeps_no_adapter_s_tensors_and_a_retained_graph_does():
    def stacks():
        gc.collect()
        return sum(type(each) is lora.AdapterStack for each in gc.get_objects())

    model, before = fused(with_lora(small())), stacks()
    loss = model(tokens(), labels=tokens()).loss
    loss.backward(retain_graph=True)
    once = {name: w.grad.clone() for name, w in model.named_parameters() if w.requires_grad}
    assert stacks() == before + 8
    loss.backward()
    assert stacks() == before
    assert worst({name: model.get_parameter(name).grad / 2 for name in once}, once) < 1e-6
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_lora_dropout_keeps_the_mean():
    adapter = lora.Adapter(torch.ones(1, 4096), torch.ones(1, 1), 2.0, 0.25, slice(0, 1))
    stack = lora.AdapterStack(emulated_ops, [adapter])
    stack.add_output(torch.ones(64, 4096), out := torch.zeros(64, 1))
    assert out.mean() == pytest.approx(2 * 4096, rel=0.01) and out.std() > 10


@given(st.integers(0, 2**31), st.floats(-60, 60), st.sampled_from(["e4m3", "e5m2"]))
@settings(max_examples=40)
def test_a_cast_is_torch_s_own_under_the_smallest_power_of_two_that_fits(seed, exponent, fmt):
    x = torch.randn(9, 16, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    ones = RowScales(torch.ones(16, 1), torch.ones(()))
    forward, backward = emulated_ops.cast, partial(emulated_ops.cast_gradient, weight=ones)
    values, scale = (forward if fmt == "e4m3" else backward)(x, Forms(rows=True)).rows
    dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[fmt]
    assert torch.frexp(scale).mantissa == 0.5
    assert 0.5 < x.abs().max() / scale / torch.finfo(dtype).max <= 1
    assert torch.equal(values, (x / scale).to(dtype).float())


def test_it_is_still_the_same_model_and_can_be_undone(tmp_path):
    plain, ids = small("qwen2"), tokens()
    model = copy.deepcopy(plain)
    weights, kinds = list(model.parameters()), [type(module) for module in model.modules()]
    assert helpers.convert(model, fuse=True, keep_head=False)[0] is model
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert relative_error(model(ids).logits, plain(ids).logits) > 0.01
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["Qwen2ForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)

    assert helpers.convert(model)[1].fused == [] and model(ids, labels=ids).logits is not None
    helpers.convert(model, fuse=True)
    helpers.convert(model, "fp32")
    assert [type(module) for module in model.modules()] == kinds
    assert torch.equal(model(ids, labels=ids).logits, plain(ids).logits)
    assert vars(model.lm_head).keys() == vars(plain.lm_head).keys()


def test_every_way_of_calling_the_model():
    plain, ids = small(), tokens()
    model = fused(plain)
    loss = model(input_ids=ids, labels=ids).loss
    assert model(ids, None, labels=ids, return_dict=False)[:2] == (loss, None)
    assert len(model(ids, labels=ids, output_hidden_states=True).hidden_states) == 3
    with torch.no_grad():
        assert model(ids, labels=ids).loss == loss
    assert model(ids, labels=ids[:, -5:], logits_to_keep=5).logits.shape == (3, 5, 272)
    assert_follows(model, plain, ids, labels=ids.masked_fill(ids > 99, 7), ignore_index=7)
    with pytest.raises(SettingError, match="a label for each token"):
        model(ids, labels=ids[:, 1:])
    with pytest.raises(SettingError, match="attention weights"):
        model(ids, output_attentions=True)


def test_a_batch_with_no_label_has_transformers_loss_and_gradients():
    for model in small(), fused(small()):
        loss, grads = loss_and_grads(model, tokens(), labels=torch.full((3, 37), -100))
        assert loss != loss and not any(grad.any() for grad in grads.values())


def test_a_second_derivative_is_refused():
    x = torch.randn(1, 8, 96, requires_grad=True)
    out = fused(small())(inputs_embeds=x).logits.square().sum()
    with pytest.raises(SettingError, match="no second derivative"):
        torch.autograd.grad(out, x, create_graph=True)[0].sum().backward()


def test_a_classifier_s_layers_are_fused_too():
    plain = hf.AutoModelForSequenceClassification.from_config(small(pad_token_id=0).config)
    model, report = helpers.convert(copy.deepcopy(plain), fuse=True)
    assert len(report.fused) == 2 and list(report.left) == ["score"]
    ids = tokens(shape=(64, 8))
    assert relative_error(model(ids).logits, plain(ids).logits) < 0.2


def test_an_unknown_model_gets_drop_in_linears_and_is_told_so():
    model = hf.AutoModelForCausalLM.from_config(hf.Gemma2Config(**SHAPE | HEADS, head_dim=16))
    _, report = helpers.convert(model, fuse=True)
    assert report.fused == [] and len(report.converted) == 14
    assert "not for gemma2" in str(report) and "llama, mistral, qwen2, qwen3" in str(report)


def own_mlp(model):
    mlp = model.model.layers[0].mlp
    mlp.__class__ = type("Mine", (type(mlp),), {})


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.GELU()), {}, "GELU, not SiLU"),
        (own_mlp, {}, "mlp is a Mine"),
        (
            lambda m: m.model.layers[0].mlp.register_forward_hook(lambda *_: None),
            {},
            "mlp has a hook",
        ),
        (lambda m: None, {"keep": "*.0.mlp.down_proj"}, "mlp.down_proj: kept on request"),
    ],
)
def test_a_layer_that_it_does_not_know_is_left_to_the_drop_in_linears(change, options, reason):
    plain = small()
    change(plain)
    model, report = helpers.convert(copy.deepcopy(plain), fuse=True, **options)
    assert report.fused == ["model.layers.1"] and reason in report.unfused["model.layers.0"]
    assert reason in str(report) and "model.layers.0.self_attn.q_proj" in report.converted
    assert_follows(model, plain, tokens())


@pytest.mark.parametrize(
    ("plain", "reason"),
    [
        (lambda: small(hidden_act="gelu"), "not SiLU"),
        (lambda: small("gemma3", hidden_activation="gelu"), "not PyTorch's GELU with tanh"),
        (lambda: small("phi3", resid_pdrop=0.1), "resid_attn_dropout has p=0.1"),
        (lambda: small(intermediate_size=100), "multiples of 16"),
        (lambda: with_lora(small(), use_dora=True), "DoRA"),
    ],
)
def test_models_with_no_layer_to_fuse(plain, reason):
    _, report = helpers.convert(plain(), fuse=True)
    assert report.fused == [] and all(reason in why for why in report.unfused.values())
    assert len(report.unfused) == 2


def test_a_vocabulary_that_fp8_cannot_take_keeps_its_head():
    plain = small(vocab_size=273)
    model, report = helpers.convert(copy.deepcopy(plain), fuse=True, keep_head=False)
    assert "multiples of 16; its loss runs in chunks" in report.left["lm_head"]
    assert_follows(model, plain, tokens())


def test_a_change_after_fusing_is_never_skipped_in_silence():
    model, ids, seen = fused(small()), tokens(), []
    model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *_: seen.append(1))
    with pytest.raises(SettingError, match="o_proj has a hook.*Convert the model again"):
        model(ids)
    helpers.convert(model, fuse=True)[0](ids)
    assert seen == [1]
    model.loss_function = lambda logits, **_: logits.sum()
    with pytest.warns(UserWarning, match="held whole"):
        assert model(ids, labels=ids).loss == model(ids).logits.sum()


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}])
@pytest.mark.parametrize("first", ["peft", "convert"])
def test_peft_may_come_before_or_after(first, settings):
    plain = with_lora(small("qwen2", tie_word_embeddings=False), **settings)
    base = small("qwen2", tie_word_embeddings=False)
    model = fused(plain) if first == "peft" else with_lora(fused(base), **settings)
    assert_follows(model, plain, tokens())
    assert model(tokens(), labels=tokens()).logits is None


def test_two_adapters_add_up_and_a_merged_one_counts_once():
    plain = with_lora(small())
    plain.add_adapter("other", peft.LoraConfig(r=4, init_lora_weights=False))
    plain.base_model.set_adapter(["default", "other"])
    model = fused(plain, store_frozen=True)
    assert_follows(model, plain, tokens())
    model.merge_adapter()
    assert relative_error(model(tokens()).logits, plain(tokens()).logits) < 0.2


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"store_frozen": True}, "fuse=True too"),
        ({"fuse": True, "store_frozen": True}, "get_peft_model"),
        ({"fuse": True, "store_frozen": True, "keep": "model.layers"}, "needs fused layers"),
        ({"keep_head": "logits"}, "fuse=True too"),
        ({"fuse": True, "keep_head": "gradients"}, "True, False or .logits."),
        ({"fuse": True, "recipe": "delayed"}, "current scaling"),
        ({"fuse": True, "precision": "nvfp4"}, "current scaling"),
        ({"fuse": True, "engine": "te"}, "engine='(auto|emulated)'"),
        ({"fuse": True, "engine": "fused"}, "engine='emulated'"),
        ({"fuse": True, "keep": "nothing"}, "matches no linear layer"),
    ],
)
@pytest.mark.parametrize("start", [small, lambda: fused(small())], ids=["plain", "fused"])
def test_a_refusal_leaves_the_model_as_it_was(start, options, remedy):
    model = start()
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(CourseError, match=remedy):
        helpers.convert(model, **options)
    assert [type(module) for module in model.modules()] == kinds
    assert isinstance(model.lm_head, nn.Linear)


def test_a_head_that_keeps_its_logits_rounds_only_its_gradients():
    results = [
        loss_and_grads(fused(small(), keep="model.layers", keep_head=keep_head), tokens())
        for keep_head in (True, "logits", False)
    ]
    (exact, expected), (loss, grads), (all_fp8, _) = results
    assert loss == exact != all_fp8
    assert 0.01 < relative_error(grads["lm_head.weight"], expected["lm_head.weight"]) < 0.08


def test_a_tied_head_trains_when_the_embedding_s_rows_get_no_gradient(no_rounding):
    plain = small("qwen2")
    for each in (model := fused(plain)), plain:
        each.model.embed_tokens.register_forward_hook(lambda _, __, rows: rows.detach())
    assert worst(*(loss_and_grads(each, tokens())[1] for each in (model, plain))) < 1e-4


def test_what_the_head_s_rows_have_in_common_gets_no_gradient():
    """Adding one vector to every row shifts all of a token's logits alike, and changes no loss."""
    torch.manual_seed(0)
    x, labels = torch.randn(512, 32, requires_grad=True), torch.randint(256, (512,))
    weight = (0.3 * torch.randn(256, 32)).index_fill(1, torch.tensor(0), 4.0)
    head = Head(emulated_ops, weight, fp8_logits=False, fp8_grads=True)
    HeadLoss.apply(x, weight, labels, head, True).backward()
    assert x.grad[:, 0].abs().max() < 1e-4 < x.grad[:, 1].abs().mean()


def test_it_can_be_undone_and_redone_after_accelerate_has_wrapped_it():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # it is one for the process
    try:
        model, ids = Accelerator(cpu=True, mixed_precision="bf16").prepare(fused(small())), tokens()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert model(ids, labels=ids).logits is None
    helpers.convert(model, "fp32")
    assert relative_error(model(ids, labels=ids).logits, small()(ids).logits) < 0.02
    assert not helpers.convert(model, fuse=True)[1].unfused
    assert model(ids, labels=ids).logits is None


def test_a_forward_that_was_patched_and_put_back_is_no_obstacle():
    plain, ids = small(), tokens()
    model = copy.deepcopy(plain)
    for precision, count in ("fp8", 2), ("fp32", 0):
        for layer in model.model.layers:
            layer.forward = layer.forward
        assert len(helpers.convert(model, precision, fuse=True)[1].fused) == count
        assert torch.equal(model(ids).logits, plain(ids).logits) == (count == 0)


def test_a_hook_on_the_head_still_gets_the_logits():
    plain, late, ids = small(), fused(small()), tokens()
    for model in plain, late:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.tanh())
    model, report = helpers.convert(copy.deepcopy(plain), fuse=True)
    assert "its head has a hook" in report.unfused["lm_head"]
    assert_follows(model, plain, ids)
    with pytest.warns(UserWarning, match="held whole"):
        assert_follows(late, plain, ids)


def test_stored_bytes_are_never_taken_for_weights():
    model = fused(with_lora(small(), target_modules=["q_proj"]), store_frozen=True)
    model.add_adapter("b", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    model.set_adapter("b")
    expected = model(tokens()).logits
    with pytest.raises(RuntimeError, match="size"):
        copy.deepcopy(model).merge_and_unload(safe_merge=True)
    merged = helpers.convert(model, fuse=True, store_frozen=True)[0].merge_and_unload(
        safe_merge=True
    )
    assert relative_error(merged(tokens()).logits, expected) < 0.2
    assert {tensor.dtype for tensor in merged.bfloat16().state_dict().values()} == {torch.bfloat16}


def test_a_vocabulary_that_is_resized_later_is_checked_again():
    usual, plain_head, fp8_head = (fused(small("qwen2"), keep_head=k) for k in (None, True, False))
    for model in usual, plain_head, fp8_head:
        torch.manual_seed(0)
        model.resize_token_embeddings(275, mean_resizing=False)
    with pytest.raises(SettingError, match="pad_to_multiple_of=16"):
        fp8_head(tokens(), labels=tokens())
    with pytest.warns(UserWarning, match="stay out of FP8.*pad_to_multiple_of=16"):
        assert worst(*(loss_and_grads(model, tokens())[1] for model in (usual, plain_head))) == 0


def test_a_warning_gives_the_share_and_the_reason_when_little_is_fused():
    shape = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    experts = hf.MixtralConfig(**shape, num_key_value_heads=2, intermediate_size=64)
    with pytest.warns(LittleFusedWarning, match="only 0% .* not for mixtral"):
        helpers.convert(hf.MixtralForCausalLM(experts), fuse=True)
    model = small()
    sizes = [
        sum(m.weight.numel() for m in part.modules() if isinstance(m, torch.nn.Linear))
        for part in (model.model.layers[1], model)
    ]
    with pytest.warns(LittleFusedWarning, match=f"only {sizes[0] / sizes[1]:.0%} .* on request"):
        helpers.convert(model, fuse=True, keep="model.layers.0")
    with warnings.catch_warnings(action="error", category=LittleFusedWarning):
        helpers.convert(small(vocab_size=8192), fuse=True)  # the head holds most of its weights
        helpers.convert(hf.MixtralForCausalLM(experts))
        helpers.forecast(hf.GPT2Config(n_layer=1))

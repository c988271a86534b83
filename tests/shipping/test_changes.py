"""`export` refuses a change that the folder would lose, and takes those that training makes."""

import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import trl_checks
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.state import AcceleratorState
from llama_checks import HEADS, SHAPE, fused, small, tokens, with_lora
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama

import helpers
from helpers.analysis.measure import relative_error
from helpers.errors import SettingError

LAYER = "model.layers.1"


@torch.no_grad()
def logits(model):
    return model.eval()(tokens(), use_cache=False).logits


def put(path, name, value):
    return lambda model, patch: patch.setattr(model.get_submodule(path), name, value)


def doubled(owner, name):
    def change(model, patch):
        target = model.get_submodule(owner) if isinstance(owner, str) else owner
        original = getattr(target, name)
        patch.setattr(target, name, functools.wraps(original)(lambda *a: 2 * original(*a)))

    return change


def own_attention(model, patch):
    table = ALL_ATTENTION_FUNCTIONS._global_mapping
    patch.setitem(table, "own", lambda module, q, *_, **__: (q.transpose(1, 2), None))
    model.config._attn_implementation = "own"


class Doubling(llama.LlamaMLP):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "act_fn is a ReLU": put(f"{LAYER}.mlp", "act_fn", nn.ReLU()),
    "norm is a LayerNorm": put("model", "norm", nn.LayerNorm(96, bias=False)),
    "mlp is a Doubling": put(f"{LAYER}.mlp", "__class__", Doubling),
    "variance_epsilon=0.1": put("model.norm", "variance_epsilon", 0.1),
    "scaling=1": put(f"{LAYER}.self_attn", "scaling", 1),
    "max_norm=0.1": put("model.embed_tokens", "max_norm", 0.1),
    "attention_scaling=2": put("model.rotary_emb", "attention_scaling", 2),
    "another inv_freq": lambda model, _: model.model.rotary_emb.inv_freq.mul_(0.9),
    "norm has a hook": lambda m, _: m.model.norm.register_forward_hook(lambda m, x, y: 2 * y),
    "head has a hook": lambda m, _: m.lm_head.register_forward_pre_hook(lambda m, x: 2 * x[0]),
    "1.mlp has a patched": doubled(f"{LAYER}.mlp", "forward"),
    "0.mlp has a patched": doubled(llama.LlamaMLP, "forward"),
    "act_fn has a patched": put(f"{LAYER}.mlp.act_fn", "forward", F.relu),
    "lm_head has a patched": put("lm_head", "forward", nn.Linear(96, 272).forward),
    "layernorm has a patched": lambda _, patch: (
        patch.setattr(llama.LlamaRMSNorm, "forward", GemmaRMSNorm.forward),
        patch.setattr(llama.LlamaRMSNorm, "_norm", lambda self, x: x, raising=False),
    ),
    "rotate_half is patched": doubled(llama, "rotate_half"),
    "linear is patched": doubled(F, "linear"),
    "attention, 'own'": own_attention,
}


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["plain", "LoRA"])
@pytest.mark.parametrize("message", CHANGES)
def test_a_change_to_the_predictions_is_refused(message, wrap, tmp_path, monkeypatch):
    model = wrap(inner := small())
    before = logits(model)
    CHANGES[message](inner, monkeypatch)
    assert relative_error(logits(model), before) > 0.01
    with pytest.raises(SettingError, match=f"{message}.*Undo that change"):
        helpers.export(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_act", "relu"),
        ("rms_norm_eps", 0.1),
        ("rope_parameters", {"rope_type": "default", "rope_theta": 5e5}),
    ],
)
def test_a_config_that_changed_after_the_model_was_built_is_refused(name, value, tmp_path):
    setattr((model := small()).config, name, value)
    with pytest.raises(SettingError, match="the config (has|gives)"):
        helpers.export(model, tmp_path)


def test_a_change_that_the_config_describes_is_written(tmp_path):
    model = small()
    model.config.hidden_act, model.config.num_hidden_layers = "relu", 1
    del model.model.layers[0]
    model.model.layers[0].mlp.act_fn = nn.ReLU()
    model.resize_token_embeddings(288, mean_resizing=False)
    loaded = hf.AutoModelForCausalLM.from_pretrained(helpers.export(model, tmp_path))
    assert relative_error(logits(loaded), logits(model)) < 0.1


def test_a_change_inside_a_copy_that_peft_trains_is_refused(tmp_path):
    model = with_lora(small(), target_modules=["q_proj"], modules_to_save=["mlp"])
    model.get_base_model().model.layers[0].mlp.modules_to_save["default"].act_fn = nn.ReLU()
    with pytest.raises(SettingError, match="act_fn is a ReLU"):
        helpers.export(model, tmp_path)


def to_torchao(model):
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model)


HARMLESS = {
    "inputs that need gradients": lambda model: model.enable_input_require_grads(),
    "hidden states": lambda model: model(tokens(), output_hidden_states=True),
    "a backward hook": lambda model: model.lm_head.register_full_backward_hook(print),
    "a compiled forward": lambda m: setattr(
        m, "forward", torch.compile(m.forward, backend="eager")
    ),
    "a forward put back": lambda model: setattr(model, "forward", model.forward),
    "a device map": lambda model: add_hook_to_module(model, AlignDevicesHook("cpu"), append=True),
    "rounded frequencies": lambda model: model.model.rotary_emb.bfloat16().float(),
    "dropout": lambda model: setattr(model.model.layers[0].self_attn, "attention_dropout", 0.1),
    "a subclass": lambda model: setattr(model, "__class__", type("Mine", (type(model),), {})),
    "torchao": to_torchao,
}


def weights(model, folder):
    return (helpers.export(model, folder) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_what_leaves_the_predictions_alone_changes_no_byte(change, tmp_path):
    change(model := small())
    assert weights(model, tmp_path / "changed") == weights(small(), tmp_path / "plain")


def test_frequencies_that_follow_the_length_are_no_change(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model, fresh = (small(rope_parameters=dict(rope), max_position_embeddings=16) for _ in "ab")
    logits(model)
    assert not model.model.rotary_emb.inv_freq.equal(fresh.model.rotary_emb.inv_freq)
    assert weights(model, tmp_path / "used") == weights(fresh, tmp_path / "fresh")


@pytest.mark.parametrize("config", [hf.Gemma3TextConfig, hf.OPTConfig, hf.PhiConfig])
def test_other_families_are_taken_as_they_load(config, tmp_path):
    settings = config(**SHAPE | HEADS, pad_token_id=0)
    hf.AutoModelForCausalLM.from_config(settings).save_pretrained(tmp_path / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    loaded = hf.AutoModelForCausalLM.from_pretrained(helpers.export(model, tmp_path / "out"))
    assert relative_error(logits(loaded), logits(model)) < 0.15


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_tuned_norms_are_merged(tmp_path):
    model = peft.get_peft_model(small(), peft.LNTuningConfig(task_type="CAUSAL_LM"))
    for weight in model.parameters():
        weight.data += 0.5 * torch.randn_like(weight) * weight.requires_grad
    loaded = hf.AutoModelForCausalLM.from_pretrained(helpers.export(model, tmp_path))
    assert relative_error(logits(loaded), logits(model)) < 0.15
    assert relative_error(logits(small()), logits(model)) > 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "way"), [("SFT", "plain"), ("SFT", "lora"), ("DPO", "fused"), ("GRPO", "plain")]
)
def test_a_model_is_taken_as_a_trainer_leaves_it(kind, way, tmp_path):
    """TRL and Accelerate wrap its forward, add hooks, and change its padding token."""
    pytest.importorskip("trl")
    small().save_pretrained(folder := tmp_path / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    model = model if way == "plain" else fused(with_lora(model) if way == "lora" else model)
    settings = {"max_steps": 1, "bf16": True, "neftune_noise_alpha": 5 if kind == "SFT" else None}
    settings |= {"cast_lm_head_to_fp32": True} if kind == "GRPO" else {}
    try:
        (trainer := trl_checks.TrlChecks().trainer(kind, model, folder, settings)).train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert "_original_forward" in vars(trainer.model)
    loaded = hf.AutoModelForCausalLM.from_pretrained(
        helpers.export(trainer.model, tmp_path / "out")
    )
    assert helpers.compare(trainer.model, loaded, tokens()).kl < 0.01
    doubled("", "forward")(trainer.model, pytest.MonkeyPatch())
    with pytest.raises(SettingError, match="patched forward"):
        helpers.export(trainer.model, tmp_path / "patched")


@pytest.mark.filterwarnings("ignore")
def test_a_patch_under_a_trainer_s_wrappers_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    small().save_pretrained(folder := tmp_path / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    doubled("", "forward")(model, monkeypatch)
    try:
        trl_checks.TrlChecks().trainer("SFT", model, folder)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(SettingError, match="patched forward"):
        helpers.export(model, tmp_path / "out")

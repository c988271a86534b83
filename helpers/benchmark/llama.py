"""The benchmark's Llamas: transformers' own classes with random weights, and a step for each case.

The shapes are those of Llama 3.2 1B and Llama 3.1 8B. Every case has the same chunked loss, and
keeps the residual stream in BF16. No step is captured as a CUDA graph, since few fine-tunes can be.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from helpers.benchmark.cases import HEADS, Case, LlamaSize
from helpers.conversion.converter import convert
from helpers.conversion.decoder import chunk_loss
from helpers.errors import UnavailableError
from helpers.families import family_of
from helpers.hardware.choice import choose
from helpers.hub import enable_checkpointing, quiet_transformers
from helpers.llama.attention import flash_varlen
from helpers.model.priming import PASSES
from helpers.numerics.recipes import Recipe
from helpers.training.lean import lean_optimizer

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, PreTrainedModel
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_flash_attention


def need(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"{error}. Run: pip install {package}") from None


def config_of(size: LlamaSize) -> "LlamaConfig":
    with quiet_transformers() as transformers:
        return transformers.LlamaConfig(
            vocab_size=size.vocabulary,
            hidden_size=size.width,
            intermediate_size=size.hidden,
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            num_key_value_heads=size.kv_heads,
            max_position_embeddings=size.context,
            tie_word_embeddings=size.tied,
            use_cache=False,
        )


def random_llama(size: LlamaSize, device: str = "cuda") -> "LlamaForCausalLM":
    with quiet_transformers() as transformers, torch.device(device):
        dtype = torch.float32 if size.weights == "fp32" else torch.bfloat16
        return transformers.AutoModelForCausalLM.from_config(config_of(size), dtype=dtype).train()


def first_weights(size: LlamaSize) -> "LlamaForCausalLM":
    """A random Llama whose layers add little to the residual stream.

    As transformers draws it, a deep one amplifies every rounding error. Its FP8 gradients are then
    as far from FP32's as a broken layer's, and could not be checked.
    """
    torch.manual_seed(0)
    llama = random_llama(size)
    for layer in llama.model.layers:
        for last in layer.self_attn.o_proj, layer.mlp.down_proj:
            last.weight.data /= 1024
    return llama


def with_lora(model: "PreTrainedModel", rank: int, dropout: float = 0.0) -> "PeftModel":
    peft = need("peft", "peft")
    settings = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, lora_dropout=dropout, target_modules="all-linear"
    )
    return peft.get_peft_model(model, settings)


class TELayer(nn.Module):
    """`te.TransformerLayer` with a decoder layer's weights, in that layer's place."""

    def __init__(
        self, source: "LlamaDecoderLayer", name: str, size: LlamaSize, angles: Tensor
    ) -> None:
        super().__init__()
        self.angles = angles
        self.layer = need("transformer_engine.pytorch", "transformer-engine").TransformerLayer(
            *(size.width, size.hidden, size.heads, size.kv_heads),
            layernorm_epsilon=source.input_layernorm.variance_epsilon,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            params_dtype=source.mlp.down_proj.weight.dtype,
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            attn_input_format="bshd",
        )
        attention, mlp = self.layer.self_attention, self.layer.layernorm_mlp
        for weight, names in [
            (attention.layernorm_qkv.layer_norm_weight, ["input_layernorm"]),
            (attention.layernorm_qkv.weight, [f"self_attn.{each}_proj" for each in "qkv"]),
            (attention.proj.weight, ["self_attn.o_proj"]),
            (mlp.layer_norm_weight, ["post_attention_layernorm"]),
            (mlp.fc1_weight, ["mlp.gate_proj", "mlp.up_proj"]),
            (mlp.fc2_weight, ["mlp.down_proj"]),
        ]:
            parts = {f"{name}.{each}.weight": source.get_submodule(each).weight for each in names}
            weight.data.copy_(torch.cat([part.data for part in parts.values()]))
            weight.stacks = {each: len(part) for each, part in parts.items()}

    def forward(self, x: Tensor, **_: object) -> Tensor:
        return self.layer(x, rotary_pos_emb=self.angles)


def use_te(
    body: "LlamaModel", size: LlamaSize, scaling: str
) -> Callable[[], AbstractContextManager[object]]:
    """Replace the layers. Returns what must surround each forward pass."""
    choose("fp8", "te")
    from helpers.engines.te import te, te_recipe, te_recipes

    positions = torch.arange(size.context).cuda().float()
    angles = torch.outer(positions, body.rotary_emb.inv_freq.float()).repeat(1, 2)[:, None, None]
    for index, layer in enumerate(body.layers):
        body.layers[index] = TELayer(layer, f"model.layers.{index}", size, angles)
    recipe = te_recipe(Recipe(scaling))
    if scaling == "current":  # the fast accumulator, as in ours; delayed scaling has no such field
        recipe.fp8_gemm_dgrad = te_recipes.MMParams(use_split_accumulator=False)
    return lambda: te.autocast(enabled=True, recipe=recipe)


def quantize_to_nf4(llama: "LlamaForCausalLM") -> None:
    """What `load_in_4bit` does to the layers, with QLoRA's settings."""
    bnb = need("bitsandbytes", "bitsandbytes").nn
    for layer in llama.model.layers:
        for path in family_of(layer).linears:
            weight = layer.get_submodule(path).weight.data
            with torch.device("meta"):
                linear = bnb.Linear4bit(*weight.T.shape, False, torch.bfloat16, quant_type="nf4")
            linear.weight = bnb.Params4bit(weight, quant_type="nf4", module=linear).cuda()
            layer.set_submodule(path, linear)
    llama.is_loaded_in_4bit = True  # peft then uses its own layer for these


def varlen_attention(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **inputs: Any
) -> tuple[Tensor, None]:
    """What flash_attention_2 does with a padding-free batch, through torch's copy of its kernel."""
    q, k, v = (each[0].transpose(0, 1).to(v.dtype) for each in (q, k, v))
    starts, longest = inputs["cu_seq_lens_q"], inputs["max_length_q"]
    return flash_varlen(q, k, v, starts, longest, scaling, None)[None], None


def recomputing(forward: Callable[..., Tensor], rank: int | None) -> Callable[..., Tensor]:
    """Recompute what the fused layer does: all but the matmuls and attention.

    An adapter's output is as large as its layer's, and costs little, so it is recomputed too.
    """

    def policy(_: object, op: Any, *args: Any, **__: object) -> CheckpointPolicy:
        large = op is aten.mm.default and args[1].shape[0] != rank
        keep = large or getattr(op, "overloadpacket", None) in ATTENTION
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    # With the `kernels` package, attention sets a variable, and would stop the compilation.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    contexts = partial(create_selective_checkpoint_contexts, policy)
    # torch.compile looks into a function, and would skip a `partial` of `checkpoint`.
    return lambda *args, **inputs: checkpoint(
        forward, *args, use_reentrant=False, context_fn=contexts, **inputs
    )


def build(
    size: LlamaSize, case: Case, backend: str | Callable[..., object] = "inductor"
) -> tuple[Any, Callable[[], AbstractContextManager[object]]]:
    """The model for a case, and what must surround each of its forward passes."""
    llama = first_weights(size)
    body, fused = llama.model, case.engine == "fused"
    context = use_te(body, size, str(case.recipe)) if case.engine == "te" else nullcontext
    if case.torchao:
        need("torchao.float8", "torchao").convert_to_float8_training(body.layers)
    if case.nf4:
        quantize_to_nf4(llama)
    if case.liger:
        patch = need("liger_kernel.transformers", "liger-kernel").apply_liger_kernel_to_llama
        patch(model=llama, fused_linear_cross_entropy=False)
    if case.padding_free and not fused:
        need("transformers", "transformers").AttentionInterface.register("varlen", varlen_attention)
        llama.set_attn_implementation("varlen")
    if size.checkpointing or case.checkpointing:
        enable_checkpointing(llama)
    model = with_lora(llama, size.lora_rank, size.lora_dropout) if size.lora_rank else llama
    if fused:
        # Every case trains the weights in the size's own dtype.
        head, lora = HEADS[case.head], bool(size.lora_rank)
        convert(model, "fp8", "fused", keep_head=head, fuse=True, store_frozen=lora, masters=False)
    elif case.chunked:
        body.embed_tokens.register_forward_hook(lambda _, __, out: out.bfloat16())
        chunk_loss(llama, "fused")
    for layer in body.layers if case.recompute else ():
        layer.forward = recomputing(layer.forward, size.lora_rank)
    for module in (*body.layers, body.norm) if case.compile else ():
        module.compile(backend=backend, dynamic=size.trainer, fullgraph=case.recompute)
    return model, context


class LlamaStep:
    """Call it with token ids, and again as labels: forward, backward, the optimizer, the loss."""

    def __init__(
        self, size: LlamaSize, case: Case, backend: str | Callable[..., object] = "inductor"
    ) -> None:
        self.model, self.context = build(size, case, backend)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        lean = case.optimizer == "lean"
        self.optimizer = (
            lean_optimizer(self.model) if lean else torch.optim.AdamW(weights, fused=True)
        )

    def set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def loss(self, tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16), self.context():
            return self.model(input_ids=tokens, labels=labels).loss

    def prime(self, tokens: Tensor, labels: Tensor) -> None:
        """As `GPT.prime_scales`. Only TE has delayed scales here."""
        for _ in range(0 if self.context is nullcontext else PASSES):
            self.loss(tokens, labels).backward()
            self.model.zero_grad()

    def __call__(self, tokens: Tensor, labels: Tensor) -> Tensor:
        (loss := self.loss(tokens, labels)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def fp32_llama(size: LlamaSize) -> "LlamaForCausalLM | PeftModel":
    """The model with none of `LlamaStep`'s changes. It recomputes, to fit in memory."""
    llama = first_weights(size)
    enable_checkpointing(llama)
    return (with_lora(llama, size.lora_rank) if size.lora_rank else llama).float()


@contextmanager
def unscaled_gradients() -> Iterator[None]:
    """Break the fused layer for a while: its gradients get a scale of 1, and underflow."""
    from helpers.llama import gpu_ops

    def one(x: Tensor, dtype: torch.dtype, token_scale: Tensor | None = None) -> Tensor:
        return x.new_ones((), dtype=torch.float32)

    measure, gpu_ops.measure = gpu_ops.measure, one
    try:
        yield
    finally:
        gpu_ops.measure = measure

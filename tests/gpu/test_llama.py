"""The fused Llama layer's kernels against their twin, one operation at a time and then together."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graph_checks import GraphChecks
from llama_checks import (
    FAMILIES,
    FusedChecks,
    assert_follows,
    fused,
    loss_and_grads,
    mixed,
    small,
    tokens,
    with_lora,
    worst,
)

import helpers
from helpers.analysis.measure import kernels, relative_error
from helpers.engines.fp8_tensors import Forms, Fp8, RowScales
from helpers.llama import emulated_ops as twin
from helpers.llama.attention import Packed, attend_packed
from helpers.llama.decoding_graphs import REPLAYS

pytestmark = [pytest.mark.gpu, pytest.mark.fused]
ALL = Forms(True, True, True)


@pytest.fixture
def ops():
    from helpers.llama import gpu_ops

    torch.manual_seed(0)
    return gpu_ops


def draw(*shape, dtype=torch.bfloat16):
    """Rows of very different sizes, and one outlier."""
    x = torch.randn(shape, device="cuda") * torch.randn(*shape[:-1], 1, device="cuda").exp()
    x.view(-1)[3] *= 300
    return x.to(dtype)


def row_scales(height):
    each = torch.randn(height, 1, device="cuda").exp()
    return RowScales(each, each.max())


def assert_same(got, expected, share=0.0):
    """All but a `share` of the values are equal: one that lay near a tie may round either way."""
    if isinstance(expected, Fp8):
        close = {"rtol": 1e-5 if share else 0, "atol": 0}
        torch.testing.assert_close(got.inverse_scale, expected.inverse_scale, **close)
        length = expected.data.shape[1]
        assert not got.data.float()[:, length:].any()  # a transpose's padding
        got, expected = got.data.float()[:, :length], expected.data
    if isinstance(expected, tuple):
        for part, expected_part in zip(got, expected, strict=True):
            if part is not None:
                assert_same(part, expected_part, share)
    else:
        assert (got.float() != expected.float()).float().mean() <= share
        assert relative_error(got.float(), expected.float()) <= (0.02 if share else 0)


@pytest.mark.parametrize(
    ("height", "width"), [(1, 16), (203, 576), (512, 2048), (33, 14336), (5, 18944)]
)
class TestOperations:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_cast(self, ops, height, width, dtype):
        x, weight = draw(height, width, dtype=dtype), row_scales(width)
        assert_same(ops.cast(x, ALL), twin.cast(x, ALL))
        assert_same(ops.cast_gradient(x, ALL, weight), twin.cast_gradient(x, ALL, weight))

    @torch.no_grad()
    def test_weights(self, ops, height, width):
        parts = [draw(16 * height, width), draw(48, width), draw(16, width, dtype=torch.float32)]
        parts[0][1] = 0
        for count in 1, 2, 3:
            parts[0].requires_grad_(count == 2)
            weight = ops.cast_weights(parts[:count])
            assert_same(weight, twin.cast_weights(parts[:count]))
            assert_same(ops.transpose(parts[:count], weight.inverse_scale), weight.data.T)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_a_matmul_applies_each_row_s_scale(self, ops, height, width, dtype):
        x, weight = draw(height, width) / 1000, draw(48, width)
        got, expected = (
            o.matmul(o.cast(x, ALL).rows, o.cast_weights([weight]), dtype) for o in (ops, twin)
        )
        assert got.dtype == dtype and relative_error(got, expected) < 0.01
        got, expected = (
            o.matmul(o.cast_tokens(x), o.cast_weights([weight]), dtype) for o in (ops, twin)
        )
        assert got.dtype == dtype and relative_error(got, expected) < 0.01

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_add_matmul(self, ops, height, width, dtype):
        grad = ops.cast_gradient(draw(height, 176), ALL, row_scales(176)).columns
        x = ops.cast(draw(height, width), ALL).columns
        product = twin.matmul(grad, x, torch.float32)
        total = (product.std() * torch.randn_like(product)).to(dtype)
        expected = total + product
        ops.add_matmul(total, grad, x)
        assert relative_error(total, expected) < (5e-4 if dtype == torch.float32 else 3e-3)

    def test_transpose(self, ops, height, width):
        codes = ops.cast_tokens(draw(16 * height, width)).data
        for each in codes, draw(16 * height, width).to(ops.E5M2):
            assert_same(*(o.transpose([each], None) for o in (ops, twin)))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_token_scales(self, ops, height, width, dtype):
        x, weight = draw(height, width), draw(48, width)
        assert_same(ops.cast_tokens(x), twin.cast_tokens(x))
        got, expected = (
            o.matmul(o.cast_tokens(x), o.cast_weights([weight]), dtype) for o in (ops, twin)
        )
        assert relative_error(got, expected) < 0.01

    @pytest.mark.parametrize("count", [1, 3])
    def test_dropout(self, ops, height, width, count):
        x, grad = draw(height, width), draw(height, count * width)
        seed = torch.tensor(2**31 - 3, device="cuda")
        assert_same(*(o.dropout(x, count, 0.3, seed) for o in (ops, twin)))
        ops.dropout_backward(grad, got := x.clone(), 0.3, seed)
        twin.dropout_backward(grad, expected := x.clone(), 0.3, seed)
        assert_same(got, expected, 0.002)

    def test_rms_norm(self, ops, height, width):
        x, grad, skip = (draw(height, width) for _ in range(3))
        weight, forms = 1 + torch.randn(width, device="cuda"), Forms(rows=True, plain=True)
        (out, norm), (expected, expected_norm) = (
            o.rms_norm(x, weight, 1e-5, forms) for o in (ops, twin)
        )
        assert_same((out, norm.normalized), (expected, expected_norm.normalized), 0.002)
        torch.testing.assert_close(norm.rstd, expected_norm.rstd)
        scale = out.rows.inverse_scale.max()
        for wanted in Forms(columns=True), Forms(plain=True), ALL:
            assert_same(
                *(o.rebuild_rms_norm(norm, scale, wanted, x.dtype) for o in (ops, twin)), 0.002
            )
        for got, exact in zip(
            *(o.norm_backward(grad, skip, norm) for o in (ops, twin)), strict=True
        ):
            assert relative_error(got, exact) < 2e-3

    def test_a_norm_on_a_branch(self, ops, height, width):
        x, residual, grad = (draw(height, width) for _ in range(3))
        weight = 1 + torch.randn(width, device="cuda")
        (out, norm), (expected, expected_norm) = (
            o.add_norm(residual, x, weight, 1e-5) for o in (ops, twin)
        )
        assert_same((out, norm.normalized), (expected, expected_norm.normalized), 0.002)
        torch.testing.assert_close(norm.rstd, expected_norm.rstd)
        for got, exact in zip(
            *(o.norm_backward(grad, None, norm) for o in (ops, twin)), strict=True
        ):
            assert relative_error(got, exact) < 2e-3

    @pytest.mark.parametrize("gelu", [False, True])
    def test_swiglu(self, ops, height, width, gelu):
        gate_up, grad, forms = draw(height, 2 * width), draw(height, width), Forms(True, plain=True)
        (out, saved), expected = (o.swiglu(gate_up, forms, gelu) for o in (ops, twin))
        assert_same((out, saved), expected, 0.005)
        scale = out.rows.inverse_scale.max()
        for full, lora in (True, False), (False, True), (True, True):
            both = Forms(True, full, lora), Forms(False, full, lora), row_scales(2 * width), gelu
            assert_same(*(o.swiglu_backward(grad, saved, scale, *both) for o in (ops, twin)), 0.005)

    def test_cross_entropy(self, ops, height, width):
        logits, labels = draw(height, width), torch.randint(width, (height,), device="cuda")
        labels[1::3] = -100
        scale = torch.tensor(2.0**-15, device="cuda")
        grads = [Fp8(torch.empty_like(logits, dtype=o.E5M2), scale) for o in (ops, twin)]
        (losses, excess), (exact, _) = map(
            lambda o, grad: o.cross_entropy(logits, labels, grad), (ops, twin), grads
        )
        torch.testing.assert_close(losses, exact, rtol=1e-5, atol=1e-4)
        torch.testing.assert_close(excess, grads[0].data.float().sum(1) * scale)
        assert_same(*grads, 0.005)
        torch.testing.assert_close(ops.cross_entropy(logits, labels, None)[0], losses)
        twin.cross_entropy(logits, labels, expected := torch.empty_like(logits))
        torch.testing.assert_close(ops.cross_entropy(logits, labels, logits)[0], losses)
        assert relative_error(logits, expected) < 1e-3


@pytest.mark.parametrize("words", [50257, 128256])
@pytest.mark.parametrize(("dtype", "spread"), [(torch.bfloat16, 5), (torch.float32, 1e9)])
def test_cross_entropy_over_a_real_vocabulary_is_torch_s(ops, words, dtype, spread):
    logits = (spread * torch.randn(9, words, device="cuda")).to(dtype)
    logits[:, 1000:20000] = -torch.inf
    labels = torch.randint(20000, words, (9,), device="cuda").index_fill(
        0, torch.tensor(4).cuda(), -100
    )
    wide = logits.double().requires_grad_()
    (exact := torch.nn.functional.cross_entropy(wide, labels, reduction="none")).sum().backward()
    torch.testing.assert_close(ops.cross_entropy(logits, labels, logits)[0], exact.float())
    torch.testing.assert_close(logits, wide.grad.to(dtype), rtol=0.01, atol=1e-12)


def rotary_tables(count, width):
    angles = torch.randn(count, 19, width // 2, device="cuda").repeat(1, 1, 2)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize(
    ("heads", "size", "turned", "tables"),
    [
        ([9, 3, 3], 64, 64, 1),
        ([4, 4, 4], 48, 48, 2),
        ([24, 8, 8], 128, 96, 2),
        ([4, 2, 2], 64, 0, 1),
    ],
)
def test_rotation(ops, heads, size, turned, tables):
    qkv, rotary = draw(2, 19, sum(heads), size), rotary_tables(tables, turned)
    parts = ops.rotate(qkv, heads, *rotary)
    assert_same(parts, twin.rotate(qkv, heads, *rotary), 0.005)
    assert_same(*(o.rotate_backward(*parts, *rotary) for o in (ops, twin)), 0.005)


@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    [
        ([32, 8, 8], 128, torch.float32),
        ([64, 8, 8], 128, torch.bfloat16),
        ([4, 1, 1], 256, torch.float32),
        ([3, 3, 3], 48, torch.bfloat16),
    ],
)
def test_rotation_with_a_norm_over_each_head(ops, heads, size, dtype):
    qkv, rotary = draw(2, 19, sum(heads), size), rotary_tables(2, size)
    weights = [(1 + torch.randn(size, device="cuda")).to(dtype) for _ in range(2)]
    got, expected = (o.rotate(qkv, heads, *rotary, weights, [1e-6, 0.1]) for o in (ops, twin))
    assert_same(got[:4], expected[:4], 0.005)
    torch.testing.assert_close(got[4], expected[4])
    arguments = *(draw(*part.shape) for part in got[:3]), *rotary, *weights, *got[3:]
    (d_qkv, *d_weights), (exact, *exact_weights) = (
        o.rotate_backward(*arguments) for o in (ops, twin)
    )
    assert_same(d_qkv, exact, 0.005)
    assert len(d_weights) == 2 and max(map(relative_error, d_weights, exact_weights)) < 1e-4


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("width", [8192, 14336, 16384, 18944, 29568])
def test_swiglu_keeps_a_token_in_registers(ops, width, gelu, monkeypatch):
    monkeypatch.setattr(ops.kernels.swiglu, "variants", {})
    ops.swiglu(draw(4, 2 * width), Forms(True, plain=True), gelu)
    (variant,) = ops.kernels.swiglu.variants.values()
    assert variant.n_spills == 0


@pytest.mark.parametrize("window", [None, 1, 5, 500])
@pytest.mark.parametrize("size", [16, 64, 256])
def test_packed_attention_is_each_sequence_s_own(size, window):
    starts = torch.tensor([0, 0, 1, 140, 177, 177], dtype=torch.int32, device="cuda")
    packed = Packed([1, 139, 37], starts, 1024)
    *qkv, grad = (torch.randn(177, heads, size, device="cuda") for heads in (6, 2, 2, 6))

    def results(dtype):  # FP32 has no flash kernel, and takes the sequences in turn
        leaves = [x.bfloat16().to(dtype).requires_grad_() for x in qkv]
        out = attend_packed(*leaves, packed, 0.1, window)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    for got, exact in zip(results(torch.bfloat16), results(torch.float32), strict=True):
        torch.testing.assert_close(got.float(), exact, rtol=0.03, atol=0.08)
    assert any("flash" in name for name in kernels(lambda: results(torch.bfloat16)))


class TestFused(FusedChecks):
    device = "cuda"


@pytest.mark.parametrize("length", [64, 128, 256])
def test_padding_that_attends_to_nothing_spoils_no_gradient(length):
    plain, ids = small("gemma3", "cuda"), tokens("cuda", (3, length))
    mask = torch.arange(length, device="cuda") < torch.tensor([[length], [55], [20]]).cuda()
    labels = ids.masked_fill(~mask, -100)
    assert_follows(fused(plain), plain, ids, attention_mask=mask.long(), labels=labels)


class TestGraphs(GraphChecks):
    device = "cuda"


def test_the_graphs_memory_is_counted_and_ends_with_the_conversion():
    def in_pools(key):
        gc.collect()
        torch.cuda.empty_cache()
        segments = torch.cuda.memory_snapshot()
        return sum(each[key] for each in segments if each["segment_pool_id"] != (0, 0))

    before = [in_pools(key) for key in ("total_size", "allocated_size")]
    model = fused(small(device="cuda", intermediate_size=16384, use_cache=False))
    for length in 100, 900, 300, 2000:
        loss_and_grads(model, tokens("cuda", (2, length)))
    held = in_pools("total_size") - before[0]
    assert held > 2**28 and in_pools("allocated_size") - before[1] > 0.95 * held
    helpers.convert(model, "fp32")
    assert in_pools("total_size") - before[0] < 0.2 * held


def test_graphs_are_captured_when_the_cache_has_filled_the_gpu(monkeypatch):
    model, cached = fused(small(device="cuda", use_cache=False)), torch.empty(2**28, device="cuda")
    del cached
    before = torch.cuda.memory_reserved()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 100))
    loss_and_grads(model, tokens("cuda", (1, 555)))
    assert torch.cuda.memory_reserved() < before - 2**29


def test_generating_and_training_take_turns_in_one_pool_from_any_thread_and_stream():
    model, ids = fused(small(device="cuda", use_cache=False)), tokens("cuda")
    other = copy.deepcopy(model)
    logits, grads = one_token_at_a_time(other, ids[:, :4]), loss_and_grads(model, ids)[1]

    def on_a_new_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            return [one_token_at_a_time(other, ids[:, :4]).cpu() for _ in range(10)]

    with ThreadPoolExecutor() as threads:
        generated = threads.submit(on_a_new_stream)
        assert all(worst(loss_and_grads(model, ids)[1], grads) == 0 for _ in range(10))
    assert all(torch.equal(each, logits.cpu()) for each in generated.result())


@pytest.mark.parametrize("family", [*FAMILIES, "lora"])
def test_a_whole_model_is_nearer_to_its_twin_than_to_the_plain_model(family):
    plain = with_lora(small(device="cuda")) if family == "lora" else small(family, "cuda")
    options = {"keep_head": False, "store_frozen": family == "lora"}
    models = *(fused(plain, "fp8", engine, **options) for engine in ("fused", "emulated")), plain
    real, emulated, exact = (loss_and_grads(model, tokens("cuda"))[1] for model in models)
    assert worst(real, emulated) < worst(real, exact)


@pytest.mark.hopper
def test_fp8_matmuls_really_run_and_frozen_weights_get_no_gradient():
    wide = {"hidden_size": 768, "intermediate_size": 1536, "num_hidden_layers": 1}
    plain, ids = small(device="cuda", **wide), tokens("cuda", (4, 256))
    for model, count in (plain, 4 * 3), (with_lora(copy.deepcopy(plain)), 4 * 2):
        model = fused(model, keep_head=True)
        names = kernels(lambda model=model: loss_and_grads(model, ids))
        in_fp8 = [n for n in names if "e4m3" in n or "nvjet_q" in n or "nvjet_sm90_q" in n]
        assert len(in_fp8) == count, in_fp8


def one_token_at_a_time(model, ids, mode=torch.no_grad):
    with mode(), mixed("cuda"):
        return torch.cat([model(each).logits.detach() for each in ids.split(1, 1)], 1)


CHANGES = {
    "in place": lambda layer: layer.mlp.up_proj.weight.data.mul_(-2),
    "replaced": lambda layer: setattr(layer.mlp.up_proj.weight, "data", draw(176, 96).float() / 99),
    "transposed": lambda layer: layer.self_attn.o_proj.weight.t_(),
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.1),
    "scaling": lambda layer: layer.mlp.up_proj.scale_layer(3),
    "disabled": lambda layer: layer.mlp.up_proj.enable_adapters(False),
    "merged": lambda layer: layer.mlp.up_proj.merge(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_replayed_layer_sees_any_change_at_once(name):
    lora, plain, ids = (
        name in ("scaling", "disabled", "merged"),
        small(device="cuda"),
        tokens("cuda"),
    )
    model = fused(with_lora(plain) if lora else plain, store_frozen=lora).eval()
    before = one_token_at_a_time(model, ids[:, :5], torch.inference_mode)
    assert len(REPLAYS[layer := model.get_decoder().layers[0]].graphs) == 2
    with torch.no_grad():
        CHANGES[name](layer)
    after = one_token_at_a_time(model, ids[:, :5])
    assert len(REPLAYS[layer].graphs) == 2 and not torch.equal(before, after)
    assert torch.equal(after, one_token_at_a_time(model, ids[:, :5], torch.enable_grad))


@pytest.mark.parametrize("family", FAMILIES)
def test_replays_give_what_launches_give_and_end_with_the_conversion(family):
    model, ids = fused(small(family, "cuda")).eval(), tokens("cuda")[:, :6]
    launched = one_token_at_a_time(model, ids, torch.enable_grad)
    assert torch.equal(one_token_at_a_time(model, ids), launched)
    assert torch.equal(one_token_at_a_time(copy.deepcopy(model), ids), launched)
    assert model.model.layers[0] in REPLAYS
    assert helpers.convert(model, "fp32")[0].model.layers[0] not in REPLAYS


def test_one_model_s_graphs_outlive_another_s():
    ids, model = tokens("cuda")[:, :4], fused(with_lora(small(device="cuda"))).eval()
    before = one_token_at_a_time(model, ids)
    one_token_at_a_time(copy.deepcopy(model), ids)
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.equal(one_token_at_a_time(model, ids), before)


def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    model, compiled = fused(small(device="cuda"), keep_head=False), []
    loss_and_grads(model, tokens("cuda"))
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for shape in (1, 16), (2, 33), (7, 128), (1, 2):
        loss_and_grads(model, tokens("cuda", shape))
    assert not compiled


def test_a_model_that_leaves_the_gpu_is_emulated_and_says_so():
    model = fused(small(device="cuda")).cpu()
    with pytest.warns(UserWarning, match="left the GPU"):
        loss = loss_and_grads(model, tokens())[0]
    assert loss == loss_and_grads(fused(small()), tokens())[0]

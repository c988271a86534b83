import pytest
import torch
from block_reference import errors_against_reference
from engine_checks import (
    SIZE,
    TASK,
    DelayedScalingChecks,
    EngineChecks,
    OwnDelayedScalingChecks,
    build,
    on_device,
)

import helpers
from helpers.analysis.measure import kernels, relative_error, saved_tensors
from helpers.engines.emulated import EmulatedLinear
from helpers.engines.fp8_tensors import DTYPES
from helpers.errors import CourseError

pytestmark = pytest.mark.gpu


def case(precision, engine, recipe=None):
    setting = {"precision": precision, "engine": engine, "recipe": recipe}
    trial = recipe or {"fp8": "delayed"}.get(precision, precision)
    marks = {"te": [pytest.mark.te(trial)], "fused": [pytest.mark.fused]}.get(engine, [])
    marks += [pytest.mark.bf16] * (precision == "bf16")
    return pytest.param(setting, marks=marks, id="-".join(filter(None, setting.values())))


REAL_FP8 = [case("fp8", "te"), case("fp8", "fused")]
OTHERS = [
    *(case(precision, "torch") for precision in ("bf16", "fp16")),
    *(case("fp8", "te", recipe) for recipe in ("current", "block")),
    case("bf16", "te"),
    case("fp8", "emulated"),
]


@pytest.mark.parametrize("setting", REAL_FP8 + OTHERS)
class TestEngines(EngineChecks):
    def test_a_graph_replays_what_eager_steps_do(self, setting):
        eager, replayed = (
            helpers.train(TASK, **setting, size=SIZE, steps=12, eval_every=5, graph=graph)
            for graph in (False, True)
        )
        assert replayed.losses == pytest.approx(eager.losses, rel=5e-3)
        assert replayed.val_loss == pytest.approx(eager.val_loss, rel=5e-3)


@pytest.mark.parametrize("setting", REAL_FP8)
class TestRealFp8(DelayedScalingChecks):
    @pytest.mark.hopper
    def test_fp8_matmuls_really_run(self, setting):
        model = build(setting, helpers.get_size("mini", layers=1))
        names = kernels(lambda: model.loss(*on_device(model)).backward())
        fp8 = [name for name in names if "e4m3" in name and "gemm" in name or "nvjet_q" in name]
        fp8 += [name for name in names if name.startswith("nvjet_sm90_q")]
        assert len(fp8) == 4 * 3, names

    def test_scales_keep_moving_inside_a_graph(self, setting):
        seen = []

        def watch(run):
            state = run.model.scales()
            seen.append([state[f"blocks.0.qkv.{r}"].history[-1].item() for r in ("input", "grad")])

        helpers.train(TASK, **setting, size=SIZE, steps=12, on_step=watch)
        for amaxes in zip(*seen[4:], strict=True):
            assert len(set(amaxes)) > 3


@pytest.mark.parametrize("setting", [case("fp8", "fused"), case("fp8", "emulated")])
class TestOwnDelayedScaling(OwnDelayedScalingChecks):
    pass


@pytest.mark.te
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "recipe",
    [
        helpers.Recipe(history=4, margin=1),
        *(pytest.param(name, marks=pytest.mark.te(name)) for name in ("current", "block")),
    ],
)
def test_emulation_matches_te_linear_step_by_step(recipe, dtype):
    import transformer_engine.pytorch as te

    from helpers.engines.te import te_recipe, te_scales

    torch.manual_seed(0)
    ours = EmulatedLinear(512, 384, bias=False, recipe=recipe).cuda()
    theirs = te.Linear(512, 384, bias=False, params_dtype=dtype)
    ours.weight.data.copy_(theirs.weight)
    for size in 1, 2, 0.5, 30, 1, 1, 0, 1, 1, 0.1, 1:
        x = (size * torch.randn(256, 512, device="cuda")).to(dtype)
        grad = (1e-3 * size * torch.randn(256, 384, device="cuda")).to(dtype)
        results = []
        for layer, kind in (ours, torch.float32), (theirs, dtype):
            layer.zero_grad()
            leaf = x.to(kind, copy=True).requires_grad_()
            with te.autocast(enabled=layer is theirs, recipe=te_recipe(ours.recipe)):
                out = layer(leaf)
            out.backward(grad.to(kind))
            results.append((out, leaf.grad, layer.weight.grad))
        for got, expected in zip(*results, strict=True):
            assert relative_error(got, expected) < 3e-3 if size else not got.any()
        torch.testing.assert_close(ours.scales(), te_scales(theirs), rtol=1e-6, atol=0)


@pytest.mark.te
def test_scales_survive_a_bf16_pass_and_no_pickle_is_stored():
    model = helpers.build_model(SIZE, "fp8", "te")
    model.prime_scales(*on_device(model))
    before = {name: state.scale.item() for name, state in model.scales().items()}
    model.block(0)(torch.randn(4, 32, SIZE.width, device="cuda", dtype=torch.bfloat16))
    assert {name: state.scale.item() for name, state in model.scales().items()} == before
    assert 1.0 not in before.values()
    assert not any("_extra_state" in name for name in model.state_dict())


@pytest.mark.fused
class TestFused:
    @pytest.mark.parametrize(
        ("batch", "time", "width"), [(1, 9, 64), (3, 47, 96), (1, 129, 384), (2, 512, 2048)]
    )
    def test_partial_tiles_are_as_accurate_as_emulation(self, batch, time, width):
        size = helpers.Size(width, 1, width // 32, time, batch)
        fused, emulated = (
            errors_against_reference(model.block(0), batch, time, model.dtype)
            for model in (helpers.build_model(size, "fp8", name) for name in ("fused", "emulated"))
        )
        for name, error in fused.items():
            assert error < min(1.35 * emulated[name], 0.16), (name, fused, emulated)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
    def test_casts_equal_round_to_and_saturate(self, fmt, dtype):
        from helpers.engines import fp8_ops

        torch.manual_seed(0)
        x = torch.randn(203, 80, device="cuda") * torch.logspace(-7, 6, 80, device="cuda")
        x = x.to(dtype)
        amax, inverse_scale = torch.zeros((), device="cuda"), torch.tensor(0.25, device="cuda")
        slot = fp8_ops.Slot(DTYPES[fmt], inverse_scale, amax)
        rows, columns = fp8_ops.cast_and_transpose([x], slot)
        assert torch.equal(rows.data.float(), helpers.round_to(4 * x, fmt))
        assert torch.equal(columns.data.float()[:, :203], rows.data.float().T)
        assert columns.data.shape == (80, 208) and not columns.data.float()[:, 203:].any()
        assert amax == x.abs().max()
        assert fp8_ops.cast(x * torch.nan, slot).data.float().isnan().all()

    @pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
    @pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
    def test_a_cast_clips_any_number_and_makes_nan_of_the_rest(self, fmt, bad):
        from helpers.engines import fp8_ops

        x = torch.ones(16, 16, device="cuda")
        x[0, :4] = torch.tensor([3e38, -3e38, 1.0625001 / 4, 1.1250001 / 4])  # just above ties
        expected = helpers.round_to(4 * x, fmt)
        x[3, 5], expected[3, 5] = bad, torch.nan
        slot = fp8_ops.Slot(DTYPES[fmt], x.new_tensor(0.25), x.new_zeros(()))
        rows, columns = fp8_ops.cast_and_transpose([x], slot)
        for got in rows.data.float(), columns.data.float().T:
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert slot.amax.isfinite()

    @pytest.mark.parametrize(("batch", "time", "width"), [(3, 47, 96), (4, 512, 1024)])
    def test_a_retained_graph_gives_the_same_gradients_again(self, batch, time, width):
        """Only the last pass may write a gradient over the GELU's saved input."""
        torch.manual_seed(0)
        block = helpers.build_model(helpers.Size(width, 1, 2, time, batch), "fp8", "fused").block(0)
        x, grad = torch.randn(2, batch, time, width, device="cuda", dtype=torch.bfloat16)
        out, weights = block(x), [block.fc1.weight, block.fc2.weight, block.norm2.weight]
        passes = [
            torch.autograd.grad(out, weights, grad, retain_graph=r) for r in (True, True, False)
        ]
        assert all(gradient.any() for gradient in passes[0])
        torch.testing.assert_close(passes[1:], passes[:1] * 2, rtol=0, atol=0)

    def test_the_gelus_backward_equals_autograd_s(self):
        from helpers.engines import fp8_ops

        torch.manual_seed(0)
        x, grad = torch.randn(2, 203, 80, device="cuda", dtype=torch.bfloat16)
        forward, backward = (
            fp8_ops.Slot(t, x.new_tensor(0.25).float(), None) for t in DTYPES.values()
        )
        kept = fp8_ops.cast(3 * x, forward)
        x = (kept.data.float() / 4).requires_grad_()
        (out := torch.nn.functional.gelu(x, approximate="tanh")).backward(grad.float())
        exact = [helpers.round_to(4 * t, f) for t, f in [(x.grad, "e5m2"), (out.detach(), "e4m3")]]
        together = fp8_ops.gelu_backward(grad, kept, backward, forward)
        for got, want in zip(together, [exact[0], exact[0].T, exact[1].T], strict=True):
            assert relative_error(got.data.float()[:, : want.shape[1]], want) < 0.02

    @pytest.mark.parametrize("shape", [(1, 1, 64), (3, 47, 384), (8, 512, 768), (1, 600, 8192)])
    def test_the_final_norm_equals_pytorch_s(self, shape):
        from helpers.engines.fused import FinalNorm

        torch.manual_seed(0)
        ours, plain = FinalNorm(shape[-1]).cuda(), torch.nn.LayerNorm(shape[-1]).cuda()
        plain.load_state_dict({name: torch.randn(shape[-1]) for name in ("weight", "bias")})
        ours.load_state_dict(plain.state_dict())
        x, grad = (3 * torch.randn(2, *shape, device="cuda") + 1).bfloat16()
        results = []
        for norm, leaf in (ours, x.clone()), (plain, x.float()):
            out = norm(leaf.requires_grad_())
            results.append(
                [out, *torch.autograd.grad(out, [leaf, *norm.parameters()], grad.to(out))]
            )
        # Only the weight's gradient has much of the saved input in it, which is in E4M3.
        for got, exact, most in zip(*results, [0.003, 0.01, 0.05, 1e-5], strict=True):
            assert relative_error(got, exact) < most

    def test_the_gelus_scale_catches_up_with_an_input_that_saturates(self):
        model = helpers.build_model(SIZE, "fp8", "fused")
        model.prime_scales(*on_device(model))
        state = model.scales()["blocks.0.gelu.input"]
        before = state.history[-1].item()
        with torch.no_grad():
            model.block(0).norm2.weight.mul_(20)
        for _ in range(2):
            model.prime_scales(*on_device(model))
        assert state.history[-1].item() == pytest.approx(20 * before, rel=0.15)

    def test_scale_updates_equal_the_plain_ones(self):
        from helpers.engines import fp8_ops
        from helpers.numerics.scaling import DelayedScale

        torch.manual_seed(0)
        ours = DelayedScale(torch.ones(3, device="cuda"), torch.zeros(5, 3, device="cuda"))
        plain = DelayedScale(*(part.clone() for part in ours))
        for size in [0, 1, 100, 1, torch.inf, 1, 1, torch.nan, *[0.1] * 6, *[0] * 6]:
            ours.history[0] = plain.history[0] = size * torch.rand(3, device="cuda")
            fp8_ops.update_scales(*ours, torch.full((3,), 448.0, device="cuda"))
            plain.update(helpers.FORMATS["e4m3"], margin=0)
            torch.testing.assert_close(ours, plain, rtol=1e-6, atol=0, equal_nan=True)

    def test_keeps_fourteen_bytes_per_token_and_width(self):
        size = helpers.Size(1024, 1, 8, 256, 4)
        block = helpers.build_model(size, "fp8", "fused").block(0)
        x = torch.randn(4, 256, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        saved = saved_tensors(lambda: block(x), block.parameters())
        assert sum(tensor.bytes for tensor in saved) / x.numel() == pytest.approx(14, abs=0.1)

    def test_the_8_bit_optimizer_follows_adamw_inside_a_graph(self):
        pytest.importorskip("torchao")
        plain, lean = (
            helpers.train(TASK, "fp8", "fused", SIZE, 30, optimizer=optimizer)
            for optimizer in ("adamw", "adamw-8bit")
        )
        assert lean.losses == pytest.approx(plain.losses, rel=0.01)


def test_fp16_trains_with_the_8_bit_optimizer():
    pytest.importorskip("torchao")
    plain, lean = (
        helpers.train(TASK, "fp16", "torch", SIZE, 12, optimizer=optimizer)
        for optimizer in ("adamw", "adamw-8bit")
    )
    assert lean.losses == pytest.approx(plain.losses, rel=0.01)


@pytest.mark.bf16
def test_out_of_memory_names_the_remedy_and_the_gpu_carries_on():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / total)
    try:
        with pytest.raises(CourseError, match="Out of memory.*Lower the batch"):
            helpers.train(TASK, "bf16", "torch", helpers.get_size("mini", batch=4096), 5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    run = helpers.train(TASK, "bf16", "torch", SIZE, 5)
    assert run.losses[-1] < run.losses[0]

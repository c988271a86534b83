import copy

import pytest
import torch
from conversion_checks import BadValueChecks, ConversionChecks, gradients, language_model, mlp
from torch import nn

import helpers
from helpers.analysis.measure import kernels, relative_error
from helpers.conversion.linears import switch
from helpers.numerics.recipes import RECIPES

pytestmark = pytest.mark.gpu


class GpuChecks(ConversionChecks):
    device = "cuda"

    def test_a_subclass_that_casts_takes_bf16_inputs_with_fp32_weights(self):
        class Casting(nn.Linear):
            def forward(self, x):
                return nn.functional.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))

        layer, x = Casting(64, 64).cuda(), torch.randn(16, 64).to("cuda", torch.bfloat16)
        expected, out = layer(x), self.convert(layer)[0](x)
        out.sum().backward()
        assert out.dtype == torch.bfloat16 and 0 < relative_error(out, expected) < 0.06
        assert layer.weight.grad.dtype == torch.float32

    def test_a_model_that_leaves_the_gpu_says_so_and_comes_back(self):
        model, _ = self.convert(mlp(), keep_head=False)
        x = torch.randn(16, 32)
        before = model(x.cuda())
        with pytest.warns(UserWarning, match="left the GPU"):
            assert relative_error(model.cpu()(x), before) < 0.015
        assert torch.equal(model.cuda()(x.cuda()), before)

    def test_a_compiled_model_agrees_with_an_eager_one(self):
        torch.manual_seed(0)
        plain, x, results = mlp(), torch.randn(3, 9, 32, device="cuda"), []
        torch.compiler.reset()
        for prepare in lambda model: model, torch.compile:
            model, _ = self.convert(copy.deepcopy(plain), keep_head=False)
            with torch.autocast("cuda", torch.bfloat16):
                out = prepare(model)(x)
            out.backward(x.to(out))
            results.append((out, gradients(model)))
        errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
        assert max(errors) < 0.03 and results[1][0].dtype == torch.bfloat16, errors

    @pytest.mark.parametrize(
        "prepare", [lambda layer: layer, torch.compile], ids=["eager", "compiled"]
    )
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["trained", "frozen"])
    def test_backward_keeps_only_fp8_copies_of_the_weight(self, prepare, dtype):
        """At most the rounded weight and its transpose, at a byte a value each."""
        torch.manual_seed(0)
        torch.compiler.reset()
        plain = nn.Linear(2048, 2048, False, "cuda", dtype).requires_grad_(dtype == torch.float32)
        layer = prepare(self.convert(copy.deepcopy(plain))[0])
        x = torch.randn(16, 2048, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            (expected,) = torch.autograd.grad(plain(x).sum(), x)
            layer(x).sum().backward()  # this allocates the workspaces
            before, out = torch.cuda.memory_allocated(), layer(x)
        assert torch.cuda.memory_allocated() - before < 2.1 * plain.weight.numel()
        # Rounding the gradient to E5M2 and the weight to E4M3 costs about 6%.
        assert relative_error(torch.autograd.grad(out.sum(), x)[0], expected) < 0.08

    @pytest.mark.hopper
    def test_the_matmul_is_another_kernel_than_bf16s(self):
        plain = nn.Linear(512, 512, bias=False).to("cuda", torch.bfloat16)
        layer, _ = self.convert(copy.deepcopy(plain))
        x = torch.randn(512, 512).to(plain.weight)
        ours, theirs = kernels(lambda: layer(x)), kernels(lambda: plain(x))
        assert any("nvjet" in name or "gemm" in name for name in ours), ours
        assert not set(ours) & set(theirs), (ours, theirs)

    def test_the_verdict_measures_and_leaves_the_model_alone(self):
        model = language_model("gpt2").cuda()
        batches = list(torch.randint(96, (4, 3, 12)))  # on the CPU, as a loader gives them
        before, state = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
        verdict = helpers.assess(model, batches, engine=self.engine, steps=3, seeds=2)
        print(verdict, verdict.layers, verdict.runs, sep="\n")
        assert verdict.report.engine == self.engine
        assert verdict.cost.measured
        assert min(verdict.cost.bf16_mib, verdict.cost.fp8_mib) > 1
        assert 0 < abs(verdict.gap) < 0.05
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert torch.equal(torch.cuda.get_rng_state(), state)


def case(engine, name, *marks):
    return pytest.param(engine, RECIPES[name], marks=marks, id=f"{engine}-{name}")


@pytest.mark.parametrize(
    ("engine", "recipe"),
    [
        *(case("te", n, pytest.mark.te(n)) for n in ("current", "block", "mxfp8", "nvfp4")),
        case("fused", "current", pytest.mark.fused),
        *(case("emulated", name, pytest.mark.bf16) for name in ("delayed", "nvfp4")),
    ],
)
class TestBadValues(BadValueChecks):
    device = "cuda"


@pytest.mark.te("current")
class TestTE(GpuChecks):
    engine = "te"

    @pytest.mark.te("block")
    def test_block_scaling_matches_its_emulation(self):
        torch.manual_seed(0)
        plain, x = nn.Linear(256, 176).cuda(), torch.randn(3, 9, 256, device="cuda")
        results = []
        for engine in "te", "emulated":
            layer, _ = helpers.convert(copy.deepcopy(plain), engine=engine, recipe="block")
            out = layer(x)
            out.backward(x[..., :176])
            results.append((out, gradients(layer)))
        errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
        assert max(errors) < 0.01, errors

    def test_a_backward_pass_in_high_precision_still_has_its_weight(self, monkeypatch):
        """NVTE_BACKWARD_OVERRIDE sets this field of every recipe."""
        from helpers.engines import te_linear

        key = torch.Size([64, 64]), RECIPES["current"], torch.device("cuda", 0)
        monkeypatch.setattr(
            te_linear.weightless_linear(*key)[1], "backward_override", "high_precision"
        )
        plain, x = nn.Linear(64, 64).cuda(), torch.randn(64, 64, device="cuda", requires_grad=True)
        layer, _ = self.convert(copy.deepcopy(plain))
        got, expected = (torch.autograd.grad(each(x), x, x)[0] for each in (layer, plain))
        assert relative_error(got, expected) < 0.005

    @pytest.mark.parametrize("mixed", [False, True])
    def test_nvfp4_hands_te_only_bf16(self, monkeypatch, mixed):
        """With FP8 standing in for NVFP4's kernels, so that it runs before Blackwell."""
        from helpers.engines import te_linear

        layer, settings = te_linear.weightless_linear(
            torch.Size([64, 64]), RECIPES["current"], "test"
        )
        monkeypatch.setattr(te_linear, "weightless_linear", lambda *key: (layer, settings))
        plain, x, seen = nn.Linear(64, 64).cuda(), torch.randn(64, 64, device="cuda"), []
        ours = copy.deepcopy(plain)
        switch(ours, RECIPES["nvfp4"], engine="te")
        with (
            layer.register_forward_hook(lambda _, args, out: seen.extend([args[0], out])),
            torch.autocast("cuda", torch.bfloat16, enabled=mixed),
        ):
            got, expected = ours(x), plain(x)
        for out in got, expected:
            out.backward(x.to(out))
        assert [tensor.dtype for tensor in seen] == [torch.bfloat16] * 2
        assert got.dtype == expected.dtype and relative_error(got, expected) < 0.06
        assert relative_error(gradients(ours), gradients(plain)) < 0.1


@pytest.mark.fused
class TestNative(GpuChecks):
    engine = "fused"

"""Every Triton kernel compiles for Ada, Hopper and Blackwell. Compiling needs no GPU."""

import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launches import noting_launches

import helpers
from helpers.engines.fp8_tensors import Forms, Fp8, RowScales
from helpers.engines.launch import Launcher

triton = pytest.importorskip("triton", reason="needs Triton, which PyTorch installs only on Linux")
CAPABILITIES = [89, 90, 100]
ROOT = Path(helpers.__file__).parents[1]


def run_the_gpt_block():
    from helpers.engines.fused import FusedBlock

    block = FusedBlock(helpers.Size(128, 1, 2, 16, 1), helpers.Recipe())
    x = torch.zeros(1, 16, 128, dtype=torch.bfloat16, requires_grad=True)
    block.final_norm(128)(block(x)).backward(x.detach())


def run_the_llama_operations():
    """At the widths of Llama 3.2 1B, with every form of each result."""
    from helpers.llama import gpu_ops as ops

    x, hidden, gate_up = (torch.zeros(16, n, dtype=torch.bfloat16) for n in (2048, 8192, 16384))
    forms, table = Forms(True, True, True), torch.zeros(1, 16, 64)
    weight = ops.cast_weights([x.float()] * 3)
    scales = RowScales(weight.inverse_scale, weight.inverse_scale.max())
    ops.transpose([x.float()] * 3, scales.each)
    ops.cast(x, forms)
    ops.cast_gradient(x, forms, scales)
    ops.transpose([ops.cast_tokens(x).data], None)
    ops.dropout_backward(ops.dropout(x, 3, 0.05, seed := torch.tensor(7)), x, 0.05, seed)
    normed, norm = ops.rms_norm(x, torch.zeros(2048), 1e-5, forms)
    ops.rebuild_rms_norm(norm, scale := normed.rows.inverse_scale.max(), forms, x.dtype)
    ops.norm_backward(x, x, norm)
    saved = ops.swiglu(gate_up, forms)[1]
    ops.swiglu_backward(hidden, saved, scale, forms, forms, scales)
    qkv = ops.rotate(x.new_zeros(1, 16, 48, 64), [32, 8, 8], table, table)
    ops.rotate_backward(*qkv, table, table)
    for grad in None, hidden, Fp8(codes := hidden.to(ops.E5M2), scale):
        ops.cross_entropy(hidden, torch.zeros(16, dtype=torch.int64), grad)
    ops.transpose([codes], None)
    ops.add_matmul(torch.zeros(16, 16), Fp8(codes, scale), Fp8(saved.data, scale))


def run_the_relatives_operations():
    """Gemma 3's norms and GELU, Phi-4-mini's partial rotation, and SmolLM3's lack of one."""
    from helpers.llama import gpu_ops as ops

    x, forms = torch.zeros(16, 2560, dtype=torch.bfloat16), Forms(True, True, True)
    ops.norm_backward(x, None, ops.add_norm(x, x, torch.zeros(2560), 1e-6)[1])
    out, saved = ops.swiglu(x.repeat(1, 2), forms, True)
    scales = RowScales(torch.ones(5120, 1), torch.ones(()))
    ops.swiglu_backward(x, saved, out.rows.inverse_scale.max(), forms, forms, scales, True)
    for width, weights in (128, [torch.zeros(128)] * 2), (96, []), (0, []):
        qkv, tables = x.new_zeros(1, 16, 48, 128), [torch.zeros(1, 16, width)] * 2
        q, k, v, *saved = ops.rotate(qkv, [32, 8, 8], *tables, weights, [1e-6] * len(weights))
        ops.rotate_backward(q, k, v, *tables, *weights, *saved)


def run_the_drop_in_layer():
    from helpers.engines.native_linear import cast

    cast(torch.zeros(16, 2048, dtype=torch.bfloat16), "e5m2", torch.ones(2048, 1))


@pytest.fixture(scope="module")
def launches():
    """For each kernel, the arguments of each variant that the code launches. Nothing runs."""
    with noting_launches() as noted:
        run_the_gpt_block()
        run_the_llama_operations()
        run_the_relatives_operations()
        run_the_drop_in_layer()
    found = {}
    for kernel, args, options in noted:
        kinds = [arg.dtype if torch.is_tensor(arg) else type(arg) is int or arg for arg in args]
        kinds += args[-4:-3] if kernel.__name__ == "rotate" else ()  # the pairs that turn
        found.setdefault(kernel, {}).setdefault(repr(kinds), (args, options))
    return {kernel: list(variants.values()) for kernel, variants in found.items()}


def test_no_kernel_is_left_out(launches):
    functions = set()
    for path in ROOT.glob("helpers/**/*.py"):
        if re.search(r"\bjit\b", path.read_text(encoding="utf-8")):
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            found = [f.kernel if isinstance(f, Launcher) else f for f in vars(module).values()]
            functions |= {f for f in found if isinstance(f, triton.JITFunction)}
    reached = set(launches)
    for _ in functions:
        source = "".join(function.src for function in reached)
        reached |= {f for f in functions if re.search(rf"(?<!def )\b{f.__name__}\(", source)}
    assert reached == functions, "Launch the new kernel above, or delete the unused function."


def test_no_kernel_with_arithmetic_relies_on_triton_s_default_for_fusing_it(launches):
    unasked = {k.__name__ for k, each in launches.items() if not each[0][1].get("enable_fp_fusion")}
    assert unasked <= {"update_scales"}


@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{}".format)
def test_each_kernel_compiles_and_rounds_to_fp8_only_once(launches, capability, monkeypatch):
    """Each GPU gets every kernel. To save time, the GPUs divide a kernel's variants among them."""
    gpu = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))
    casts = set()
    for kernel, variants in launches.items():
        for args, options in variants[CAPABILITIES.index(capability) :: 3] or variants[:1]:
            compiled = kernel.run(*args, grid=(1,), warmup=True, **options)
            assert compiled.asm["cubin"] and f".target sm_{capability}" in compiled.asm["ptx"]
            # Any GPU gives a block 48 KiB. A matmul's tiles need more, and an L4 gives up to 99.
            kib = 99 if kernel.__name__ == "add_matmul" else 48
            assert compiled.metadata.shared <= kib * 1024, kernel
            casts |= set(re.findall(r"cvt[.\w]*\.e[45]m[23]x2\.\w+", compiled.asm["ptx"]))
    assert casts == {"cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.satfinite.e5m2x2.f32"}

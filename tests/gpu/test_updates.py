"""Small updates on the real kernels, and a conversion that follows the model to the GPU."""

import copy
import io
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf
from llama_checks import fused, loss_and_grads, small, tokens, with_lora
from trl_checks import TrlChecks
from update_checks import UpdateChecks

import helpers
from helpers.errors import OutOfMemoryError, UnavailableError

pytestmark = [pytest.mark.gpu, pytest.mark.fused]


class TestUpdates(UpdateChecks):
    device = "cuda"


class TestTrl(TrlChecks):
    device = "cuda"


def fp8_matmuls(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
        run()
    return sum(event.name == "aten::_scaled_mm" for event in seen.events())


@pytest.mark.parametrize("precision", ["fp8", "auto"])
@pytest.mark.parametrize("kind", ["drop-in", "fused", "stored"])
def test_a_model_converted_on_the_cpu_runs_the_kernels_once_it_is_moved(kind, precision):
    plain, ids = with_lora(small()) if kind == "stored" else small(), tokens("cuda")
    options = {"fuse": kind != "drop-in", "store_frozen": kind == "stored"}
    model, report = helpers.convert(copy.deepcopy(plain), precision, **options)
    assert report.engine == "emulated" and "takes over" in report.choice.reason
    there = helpers.convert(plain.cuda(), **options)[0]
    model.cuda()
    counts = [fp8_matmuls(lambda m=m: loss_and_grads(m, ids)) for m in (model, there)]
    assert counts[0] == counts[1] >= 16
    assert loss_and_grads(model, ids)[0] == loss_and_grads(there, ids)[0]


@pytest.mark.parametrize("fuse", [False, True])
def test_trainer_moves_a_converted_model_onto_the_kernels(fuse, tmp_path):
    model = helpers.convert(small().bfloat16(), fuse=fuse)[0]
    data = [{"input_ids": row, "labels": row} for row in tokens(shape=(8, 24))]
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, max_steps=1), train_dataset=data)
    assert fp8_matmuls(trainer.train) >= 24


def test_a_named_engine_is_kept_or_refused():
    model = helpers.convert(small(), engine="emulated")[0].cuda()
    assert not fp8_matmuls(lambda: model(tokens("cuda")))
    with pytest.raises(UnavailableError, match="move it to the GPU"):
        helpers.convert(small(), engine="fused")


def test_a_model_pickled_on_a_machine_with_no_gpu_runs_the_kernels_here(tmp_path):
    program = (
        "import helpers, sys, torch; from llama_checks import small;"
        "torch.save([helpers.convert(small(), fuse=f)[0] for f in (False, True)], sys.argv[1])"
    )
    laptop = os.environ | {"FP8_COURSE_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program, tmp_path / "m.pt"], env=laptop, check=True)
    for model in torch.load(tmp_path / "m.pt", weights_only=False, map_location="cuda"):
        assert fp8_matmuls(lambda model=model: model(tokens("cuda"))) >= 8


def test_the_gpu_holds_one_byte_for_each_stored_weight():
    plain = small(hidden_size=768, intermediate_size=4096).bfloat16().requires_grad_(False)
    torch.save(fused(plain, store_frozen=True), file := io.BytesIO())
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False, map_location="cuda")
    assert torch.cuda.memory_allocated() - before < 1.15 * plain.num_parameters()
    assert model(tokens("cuda")).logits.isfinite().all()


def test_masters_that_the_allocator_cannot_hold_leave_the_model_as_it_was():
    model = small(device="cuda", hidden_size=1536, intermediate_size=16384).bfloat16()
    before = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + model.num_parameters()  # half of what they add
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(OutOfMemoryError, match="lean_optimizer"):
            helpers.convert(model, fuse=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_device=False)

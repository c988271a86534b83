import pytest
import torch
import transformers as hf
from llama_checks import small, tokens, with_lora

import helpers
from helpers.hub import enable_checkpointing

pytestmark = [pytest.mark.gpu, pytest.mark.fused, pytest.mark.filterwarnings("error:Not every")]


@pytest.mark.parametrize("case", ["linears", "fused", "lora"])
def test_every_way_is_timed_against_compiled_bf16_on_a_tokenizer_s_batches(case):
    model, options = small(device="cuda", num_hidden_layers=1), {"fuse": case != "linears"}
    if case == "lora":
        enable_checkpointing(model)
        model, options = with_lora(model.bfloat16()), options | {"store_frozen": True}
    batches = [hf.BatchEncoding({"input_ids": x, "labels": x}) for x in tokens(shape=(12, 3, 37))]
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    verdict = helpers.assess(model, batches, steps=4, **options)
    print(verdict)
    assert verdict.cost.measured and verdict.options["fp8-torchao"].measured
    assert verdict.cost.baseline == "compiled BF16" and len(verdict.reference) == 3
    assert bool(verdict.report.fused) == options["fuse"] and abs(verdict.gap) < 0.05
    assert batches[0].input_ids.device.type == "cpu"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

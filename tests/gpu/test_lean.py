import pytest
import torch
from lean_checks import LeanChecks, push
from torch import nn

from helpers.training.lean import lean_optimizer

pytestmark = pytest.mark.gpu


class TestOnGpu(LeanChecks):
    device = "cuda"

    def test_a_new_rate_compiles_nothing(self):
        layer = self.layer(torch.bfloat16)
        optimizer = lean_optimizer(layer, 0.0)
        push(layer, optimizer, 1.0)
        with torch.compiler.set_stance("fail_on_recompile"):
            for rate in (1e-3, 1.0, 0.9):
                optimizer.param_groups[0]["lr"] = rate
                push(layer, optimizer, 1.0)

    def test_backward_does_not_wait_for_the_device(self):
        model = nn.Sequential(self.layer(), self.layer())
        optimizer, x = lean_optimizer(model), torch.ones(8, 64, device="cuda")
        try:
            for mode in "default", "error":  # the first step compiles
                loss = model(x).sum()
                torch.cuda.set_sync_debug_mode(mode)
                loss.backward()
                torch.cuda.set_sync_debug_mode("default")
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert [state["step"] for state in optimizer.state.values()] == [2, 2]

    def test_the_peak_is_the_state_and_about_one_gradient(self):
        if torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("the uncompiled step makes FP32 copies of a weight")
        layers = (nn.Linear(2048, 2048, bias=False) for _ in range(16))
        model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
        x = torch.randn(8, 2048, device="cuda", dtype=torch.bfloat16)
        model(x).sum().backward()  # cuBLAS takes its workspaces now
        optimizer = lean_optimizer(model)
        before = torch.cuda.memory_allocated()
        for _ in range(2):  # the first step compiles
            torch.cuda.reset_peak_memory_stats()
            model(x).sum().backward()
            optimizer.step()
        assert (torch.cuda.max_memory_allocated() - before) / (16 * 2048**2) < 2.5

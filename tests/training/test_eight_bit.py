"""The 8-bit optimizer against torchao's own, whose state it shares. On a GPU, it is compiled."""

import pytest
import torch
from torch import nn

import helpers
from helpers.analysis.measure import relative_error
from helpers.training.optimizers import BETAS

optim = pytest.importorskip("torchao.optim")
SHAPES = [(64, 256), (48, 128), (100,), (4096,)]  # the third is too small to be quantized


@pytest.fixture
def device():
    found = torch.device("cuda" if helpers.detect().device == "cuda" else "cpu")
    with torch.compiler.set_stance("default" if found.type == "cuda" else "force_eager"):
        yield found


@pytest.mark.parametrize("signed", [True, False])
def test_each_code_is_the_nearest_or_as_near_as_fp16_can_tell(signed):
    from helpers.training.eight_bit import Moment, nearest_codes

    torch.manual_seed(0)
    exact = torch.randn(64, 256) * torch.logspace(-8, 0, 256) * torch.logspace(-9, 9, 64)[:, None]
    exact = exact if signed else exact.abs()
    values = torch.tensor(optim.quant_utils.create_dynamic_map(signed))
    table = nearest_codes(signed, exact.device)
    moment = Moment(torch.zeros(64, 256, dtype=torch.uint8), torch.zeros(64), values, table)
    moment.copy_(exact)
    scale = exact.abs().amax(1, keepdim=True)
    best = ((exact / scale)[..., None] - values).abs().amin(-1)
    slack = 2**-10 * (exact / scale).abs() + 2**-23
    assert ((moment.float() - exact).abs() / scale <= best + slack).all()


def test_it_takes_the_steps_of_torchao_s_optimizer(device):
    from helpers.training.eight_bit import EightBitAdamW

    torch.manual_seed(0)
    start = [torch.randn(shape, device=device) for shape in SHAPES]
    ours, theirs = ([nn.Parameter(weight.clone()) for weight in start] for _ in range(2))
    idle = nn.Parameter(torch.ones(3, device=device))
    optimizers = [
        EightBitAdamW([{"params": [*ours, idle], "weight_decay": 0.1}], 1e-2, BETAS),
        optim.AdamW8bit(theirs, 1e-2, BETAS, weight_decay=0.1),
    ]
    for _ in range(6):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = 1e-3 * torch.randn_like(own)
        assert optimizers[0].step(lambda: 7) == 7
        with torch.compiler.set_stance("force_eager"):
            optimizers[1].step()
    for own, other, first in zip(ours, theirs, start, strict=True):
        assert relative_error(own - first, other - first) < 0.01
        for name, value in optimizers[1].state[other].items():
            found = optimizers[0].state[own][name]
            assert type(found) is type(value)
            found, value = (getattr(t, "dequantize", t.float)() for t in (found, value))
            assert relative_error(found, value) < 0.01
    assert idle.tolist() == [1, 1, 1]

"""The block written out in FP64, sharing no code with the engines."""

import math

import torch


def reference_block(x, weights, heads):
    def norm(x, name):
        centred = x - x.mean(-1, keepdim=True)
        normal = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, time, width = x.shape
    q, k, v = (norm(x, "norm1") @ weights["qkv.weight"].T).view(batch, time, 3, heads, -1).unbind(2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(width / heads)
    future = torch.ones(time, time, dtype=torch.bool, device=x.device).triu(1)
    attended = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -math.inf).softmax(-1), v)
    x = x + attended.reshape(batch, time, width) @ weights["proj.weight"].T
    h = norm(x, "norm2") @ weights["fc1.weight"].T
    h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
    return x + h @ weights["fc2.weight"].T


def errors_against_reference(block, batch, time, dtype):
    """The relative error of the output and of every gradient, the skip connection taken away."""
    device = block.qkv.weight.device
    generator = torch.Generator().manual_seed(batch * 1000 + time)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    with torch.no_grad():
        for name, weight in block.named_parameters():
            if weight.dim() == 2:
                weight.copy_(draw(*weight.shape) / weight.shape[1] ** 0.5)
            else:
                weight.copy_(0.3 * draw(*weight.shape) + name.endswith("weight"))
    x = (draw(batch, time, block.size.width) + 0.5).to(dtype).requires_grad_()
    grad = (1e-4 * draw(*x.shape)).to(dtype)
    for _ in range(4 if block.scales() else 1):  # delayed scaling has to see the tensors first
        block.zero_grad()
        x.grad = None
        with block.context():
            out = block(x)
        out.backward(grad)

    weights = {name: w.detach().double().requires_grad_() for name, w in block.named_parameters()}
    x64 = x.detach().double().requires_grad_()
    expected = reference_block(x64, weights, block.size.heads)
    expected.backward(grad.double())
    pairs = {name: (w.grad, weights[name].grad) for name, w in block.named_parameters()}
    pairs["output"] = (out - x64, expected - x64)
    pairs["input"] = (x.grad.double() - grad, x64.grad - grad)
    return {name: ((got - want).norm() / want.norm()).item() for name, (got, want) in pairs.items()}

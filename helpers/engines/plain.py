"""The `torch` engine: a pre-norm GPT block. It names the parameters that every engine shares."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from helpers.numerics.recipes import Recipe
from helpers.numerics.scaling import DelayedScale
from helpers.sizes import Size

LINEARS = ("qkv", "proj", "fc1", "fc2")
# Left to itself, torch.compile repeats a checkpointed region's matmuls too.
KEEP_MATMULS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


class Linear(nn.Linear):
    """Keeps its master weight in FP32, and computes in the input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.to(input.dtype))


class LayerNorm(nn.LayerNorm):
    """Reads and writes the input's dtype. (`torch.autocast` would keep an FP32 copy of it.)"""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class Block(nn.Module):
    """Maps [batch, time, width] to the same. The linear layers have no bias, as in Llama."""

    final_norm = LayerNorm  # the class of the norm that follows a model's last block

    def __init__(self, size: Size, recipe: Recipe, index: int = 0) -> None:
        super().__init__()
        self.size, self.recipe = size, recipe
        self.recompute = False
        self.norm1 = LayerNorm(size.width)
        self.qkv = self.make_linear(size.width, 3 * size.width)
        self.proj = self.make_linear(size.width, size.width)
        self.norm2 = LayerNorm(size.width)
        self.fc1 = self.make_linear(size.width, 4 * size.width)
        self.fc2 = self.make_linear(4 * size.width, size.width)

    def make_linear(self, inputs: int, outputs: int) -> nn.Linear:
        return Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.linear_after(self.norm1, self.qkv, x)
        x = x + self.drop(self.proj(self.attend(*qkv.chunk(3, dim=-1))))
        hidden = self.linear_after(self.norm2, self.fc1, x)
        return x + self.drop(self.linear_after(GELU, self.fc2, hidden))

    def linear_after(self, cheap: nn.Module, linear: nn.Module, x: Tensor) -> Tensor:
        """`linear(cheap(x))`. With `recompute`, backward rebuilds the value between the two."""
        if not self.recompute:
            return linear(cheap(x))
        return checkpoint(
            lambda x: linear(cheap(x)), x, use_reentrant=False, context_fn=KEEP_MATMULS
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention. It stays in 16 bits or more in every engine."""
        q, k, v = (t.unflatten(-1, (self.size.heads, -1)).transpose(1, 2) for t in (q, k, v))
        dropout = self.size.dropout if self.training else 0.0
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return out.transpose(1, 2).flatten(2)

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.size.dropout, self.training)

    def scales(self) -> dict[str, DelayedScale]:
        """Delayed-scaling state, by names such as "fc1.input", "fc1.weight" and "fc1.grad"."""
        return {}

    def context(self) -> AbstractContextManager[object]:
        """What must surround one forward pass through all the blocks of a model."""
        return nullcontext()

    def __setstate__(self, state: dict[str, object]) -> None:
        """In the first release's pickles, a subclass's `in_bf16` is called `kept`."""
        super().__setstate__({"in_bf16" if key == "kept" else key: state[key] for key in state})


GELU = nn.GELU(approximate="tanh")  # the variant that GPT-2 and TE use

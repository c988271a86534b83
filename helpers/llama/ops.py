"""The operations that a fused layer and its loss are written in."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from helpers.engines.fp8_tensors import Forms, Fp8, Norm, Operand, RowScales


class Ops(Protocol):
    """The modules `gpu_ops` and `emulated_ops` both have these."""

    CHUNK: int  # tokens that the loss takes at once
    E5M2: torch.dtype  # what holds values of that format

    def matmul(self, a: Fp8, b: Fp8, dtype: torch.dtype, fast_accum: bool = False) -> Tensor:
        """a @ b.T. `fast_accum` allows a faster and less exact sum."""

    def add_matmul(self, total: Tensor, a: Fp8, b: Fp8) -> None:
        """total += a @ b.T, where a and b have one scale each."""

    def cast(self, x: Tensor, forms: Forms, scale: Tensor | None = None) -> Operand:
        """E4M3 under one scale: its own, unless it is given."""

    def cast_gradient(self, grad: Tensor, forms: Forms, weight: RowScales) -> Operand:
        """The gradient of a layer's output in E5M2. Its rows carry that layer's weight scales."""

    def cast_weights(self, parts: list[Tensor], out: Fp8 | None = None) -> Fp8:
        """The parts, one below the other, in E4M3 with a scale for each row."""

    def transpose(
        self, parts: list[Tensor], scales: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """The transpose of the values that `cast_weights` gave with these scales.

        Without scales, the transpose of one matrix that is in FP8 already.
        """

    def cast_tokens(self, x: Tensor) -> Fp8:
        """E4M3 with a scale for each token, so that one token's outlier coarsens no other token."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, forms: Forms) -> tuple[Operand, Norm]:
        """RMSNorm(x) in E4M3 with a scale for each token, and what to save for backward."""

    def rebuild_rms_norm(
        self, norm: Norm, scale: Tensor, forms: Forms, dtype: torch.dtype
    ) -> Operand:
        """The output of `rms_norm` again, from what it saved, and under the one `scale`."""

    def add_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Norm]:
        """residual + RMSNorm(x), and what to save for backward."""

    def norm_backward(
        self, grad: Tensor, skip_grad: Tensor | None, norm: Norm
    ) -> tuple[Tensor, ...]:
        """The gradients of x (any skip connection's included) and of the weight."""

    def swiglu(self, gate_up: Tensor, forms: Forms, gelu: bool = False) -> tuple[Operand, Fp8]:
        """SiLU(gate) * up, and gate and up to save. Each has a scale for each token.

        With `gelu`, GELU's tanh approximation takes the place of SiLU.
        """

    def swiglu_backward(
        self,
        grad: Tensor,
        saved: Fp8,
        scale: Tensor,
        grad_forms: Forms,
        forms: Forms,
        weight: RowScales,
        gelu: bool = False,
    ) -> tuple[Operand, Operand]:
        """The gradient of gate and up, and SwiGLU's output again, under the one `scale`."""

    def dropout(self, x: Tensor, count: int, share: float, seed: Tensor) -> Tensor:
        """So many copies of x side by side, each with another `share` of its values set to 0."""

    def dropout_backward(self, grad: Tensor, d_x: Tensor, share: float, seed: Tensor) -> None:
        """Given the gradient of those copies, add x's to `d_x`."""

    def rotate(
        self,
        qkv: Tensor,
        heads: list[int],
        cos: Tensor,
        sin: Tensor,
        weights: Sequence[Tensor] = (),
        eps: Sequence[float] = (),
    ) -> tuple[Tensor, ...]:
        """Split [batch, time, heads, size] into Q, K and V, and turn Q and K by their positions.

        Only as much of a head turns as the tables are wide. With `weights` and `eps`, each head of
        Q and of K first passes an RMSNorm. Its normalized input and its rstd then follow V.
        """

    def rotate_backward(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *norms: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of `rotate`'s input and of any weights, from those of Q, K and V.

        `norms` are the two weights, and what `rotate` gave after V.
        """

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, grad: Tensor | Fp8 | None
    ) -> tuple[Tensor, ...]:
        """Each token's loss. A label of -100 counts for nothing.

        The gradient goes into `grad`, which may be the logits themselves. If it is `Fp8`, it is
        rounded to E5M2, and the second result is each token's sum of those rounded values.
        """

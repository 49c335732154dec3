"""The small parts that every encoder uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.ops.cpu.matmul import fits_products
from recbole_ext.ops.dropout import dropout
from recbole_ext.ops.feed_forward import feed_forward
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.linear import Linear
from recbole_ext.ops.precision import in_float32, widened
from recbole_ext.ops.short_sequences import swish

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "swish": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class Dropout(nn.Dropout):
    """`nn.Dropout` with a faster random mask on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p if self.training else 0.0)


class DropNorm(nn.LayerNorm):
    """LN(residual + Drop(x)): how every sub-layer ends. Under autocast it returns float32 on every device."""

    def __init__(self, width: int, dropout: float, eps: float) -> None:
        super().__init__(width, eps=eps)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.dropout(widened(x))
        return super().forward(x if residual is None else x + residual)


class FeedForward(nn.Module):
    """Two linear maps with an activation between them."""

    def __init__(
        self, width: int, inner: int, activation: str = "gelu", inner_dropout: float = 0.0, outputs: int | None = None
    ) -> None:
        super().__init__()
        self.up, self.down = Linear(width, inner), Linear(inner, outputs or width)
        self.activation = ACTIVATIONS[activation]
        self.dropout = Dropout(inner_dropout)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation is F.gelu and x.ndim == 2 and fits_products(x) and not (self.training and self.dropout.p):
            gates = x.new_ones(len(x), 1)  # One expert that is always on.
            return feed_forward(x, self.up.weight, self.up.bias, self.down.weight, gates) + self.down.bias
        if self.activation is F.silu:
            return self.down(swish(self.up(x), self.dropout.p * self.training))
        return self.down(self.dropout(self.activation(self.up(x))))


def pick(x: Tensor, at: Tensor | None) -> Tensor:
    """The rows `at`, which ascend, or all. A last layer does its position-wise work only where a prediction is read."""
    return x if at is None or len(at) == len(x) else x.index_select(0, at)


def unit_vectors(x: Tensor, eps: float = 1e-12) -> Tensor:
    return _Unit.apply(x, eps)


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = x.norm(dim=-1, keepdim=True).clamp_(min=eps).reciprocal_()
        ctx.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        return torch.addcmul(upstream, y, (upstream * y).sum(-1, keepdim=True), value=-1).mul_(scale), None


class PackedGRU(nn.GRU):
    """A GRU without biases, as in RecBole's GRU4Rec."""

    def __init__(self, width: int, hidden: int, layers: int = 1) -> None:
        super().__init__(width, hidden, layers, bias=False, batch_first=True)
        for weight in self.parameters():
            nn.init.xavier_uniform_(weight)

    @in_float32  # As in the scan, rounding would build up along a sequence. cuDNN may still multiply in TF32.
    def over(self, x: Tensor, layout: Layout) -> Tensor:
        """(T, D) to (T, hidden). A bucket's padding is on the right, where it changes no real token."""
        return layout.collect([self(part)[0] for part in layout.spread(x)])

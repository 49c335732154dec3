"""`F.normalize` along the last axis, with a backward pass of four steps where autograd takes a dozen."""

from typing import Any

import torch
from torch import Tensor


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

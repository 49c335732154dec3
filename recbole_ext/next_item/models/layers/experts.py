"""A dense mixture of experts: all of them run, weighted by a softmax gate."""

import torch
from torch import Tensor, nn

from recbole_ext.next_item.models.batch_means import batch_mean
from recbole_ext.ops.feed_forward import feed_forward


class Experts(nn.Module):
    """The X experts lie side by side in `up` and `down`, so they cost two matrix products in all."""

    def __init__(self, width: int, inner: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.up = nn.Linear(width, count * inner)
        self.down = nn.Linear(count * inner, width, bias=False)
        self.down_bias = nn.Parameter(torch.zeros(count, width))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(M, D) to the mixture (M, D) and the gates (M, X)."""
        gates = self.router(x).softmax(-1)
        mixed = feed_forward(x, self.up.weight, self.up.bias, self.down.weight, gates)
        return mixed + gates @ self.down_bias, gates


def diversity_loss(gates: Tensor) -> Tensor:
    """‖GᵀG/M - I/X‖² for gates G (M, X). Zero only when routing is both balanced and hard."""
    rows, count = gates.shape
    with torch.autocast(gates.device.type, enabled=False):  # The difference below is too small for bf16.
        gates = gates.to(torch.promote_types(gates.dtype, torch.float32))
        overlap = batch_mean(gates.T @ gates / rows, rows)
    return (overlap - torch.eye(count, device=gates.device) / count).square().sum()

"""The Mamba block (Gu and Dao, arXiv 2312.00752), with mamba-ssm's parameter names and shapes."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.convolution import short_convolution
from recbole_ext.ops.layers import DropNorm, FeedForward, pick
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.linear import Linear
from recbole_ext.ops.precision import in_float32
from recbole_ext.ops.scan import selective_scan


class Mamba(nn.Module):
    """As constructed, it has the package's initial values. E = expand x D; N = d_state."""

    no_weight_decay = ("A_log", "D")

    def __init__(self, config: NextItemSettings) -> None:
        super().__init__()
        width, d_state, d_conv = config["hidden_size"], config["d_state"], config["d_conv"]
        inner, rank = config["expand"] * width, math.ceil(width / 16)
        self.scan_kernel = config["scan_kernel"] if "scan_kernel" in config else "auto"  # noqa: SIM401
        self.in_proj = Linear(width, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, d_conv, groups=inner, padding=d_conv - 1)
        self.x_proj = Linear(inner, rank + 2 * d_state, bias=False)
        self.dt_proj = Linear(rank, inner)
        self.A_log = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        self.out_proj = Linear(inner, width, bias=False)
        with torch.no_grad():  # PyTorch's default for dt_proj.weight is already the package's ±rank^-1/2.
            step = torch.empty(inner).uniform_(math.log(1e-3), math.log(0.1)).exp()
            self.dt_proj.bias.copy_(step + torch.log(-torch.expm1(-step)))  # The inverse of softplus.

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """(T, D) to (T, D)."""
        signal, gate = self.in_proj(x).chunk(2, dim=-1)
        u = F.silu(self.convolve(signal, batch.layout))
        return self.out_proj(self.scan(u, self.dt_proj.weight, batch.layout) * F.silu(gate))

    def convolve(self, signal: Tensor, layout: Layout) -> Tensor:
        """(T, E) to (T, E): the depthwise causal convolution, never reaching into another sequence."""
        taps = self.conv1d.weight[:, 0].T.flip(0).contiguous()  # (K, E), latest first.
        assert self.conv1d.bias is not None
        return short_convolution(signal, taps, layout) + self.conv1d.bias

    def scan(self, u: Tensor, dt_weight: Tensor, layout: Layout) -> Tensor:
        """(T, E) to (T, E): the state-space model with its skip connection."""
        states = self.A_log.shape[1]
        low_rank, b, c = self.x_proj(u).split([self.dt_proj.in_features, states, states], dim=-1)
        delta = F.softplus(in_float32(F.linear)(low_rank, dt_weight, self.dt_proj.bias))
        return torch.addcmul(selective_scan(u, delta, -self.A_log.exp(), b, c, layout, self.scan_kernel), u, self.D)


class MambaLayer(nn.Module):
    """A sequence mixer such as Mamba, then a feed-forward layer."""

    def __init__(self, config: NextItemSettings, mixer: nn.Module) -> None:
        super().__init__()
        width, dropout = config["hidden_size"], config["dropout_prob"]
        self.mamba = mixer
        self.residual = config["num_layers"] > 1  # As in the authors' code.
        self.mamba_norm = DropNorm(width, dropout, config["layer_norm_eps"])
        self.feed_forward = FeedForward(width, 4 * width, inner_dropout=dropout)
        self.output_norm = DropNorm(width, dropout, config["layer_norm_eps"])

    def forward(self, x: Tensor, batch: Batch, at: Tensor | None) -> Tensor:
        """(T, D) to (T, D), or to (M, D) at the given tokens."""
        x = self.mamba_norm(pick(self.mamba(x, batch), at), pick(x, at) if self.residual else None)
        return self.output_norm(self.feed_forward(x), x)

"""Layers in which each of C clients has weights of its own, along a leading axis. A length of 1 there broadcasts.

MRFF's three backbones have one head each, and end where the feed-forward layers begin. Each takes states (C, L, D),
and returns the residual stream and what the feed-forward layers and the gate read. Padding is on the right, so a
causal mask hides it from every real position.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.ops.dropout import keyed_dropout
from recbole_ext.ops.layout import to_device
from recbole_ext.ops.linear import batched_linear

EPS = 1e-8
Drop = Callable[[Tensor], Tensor]


class ClientWeights:
    """The weights of C clients, by parameter name. `private` ones already have the client axis.

    With `tracked` = C, each weight that is used becomes a leaf with that axis, and is kept in `used`. The gradient of
    the clients' summed losses then holds each client's own gradient.
    """

    def __init__(
        self, shared: Mapping[str, Tensor], private: Mapping[str, Tensor] | None = None, tracked: int = 0
    ) -> None:
        self._shared, self._private, self._tracked = shared, private or {}, tracked
        self.used: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._private or name in self._shared

    def __call__(self, name: str, groups: Tensor | None = None) -> Tensor:
        """`groups` (C) picks each client's row of a parameter that has one for each group."""
        if name not in self.used:
            if name in self._private:
                value = self._private[name]
            else:
                value = self._shared[name][None] if groups is None else self._shared[name].index_select(0, groups)
            if self._tracked:
                value = value.detach().expand(self._tracked, *value.shape[1:]).requires_grad_()
            self.used[name] = value
        return self.used[name]

    def constant(self, name: str) -> Tensor:
        """A shared parameter that gets no gradient, with no client axis."""
        return self._shared[name].detach()

    def linear(self, name: str, x: Tensor, groups: Tensor | None = None) -> Tensor:
        """(C, L, in) to (C, L, out)."""
        weight = self(f"{name}.weight", groups)
        return batched_linear(x, weight, self(f"{name}.bias", groups) if f"{name}.bias" in self else None)

    def norm(self, name: str, x: Tensor) -> Tensor:
        """A layer norm or, for a module with no bias, an RMS norm."""
        scale = self(f"{name}.weight")[:, None]
        if f"{name}.bias" in self:
            return torch.addcmul(self(f"{name}.bias")[:, None], F.layer_norm(x, [int(x.shape[-1])], eps=EPS), scale)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * scale

    def look_up(self, name: str, rows: Tensor) -> Tensor:
        """Rows (C, ...) of each client's table, as (C, ..., width)."""
        table = self(f"{name}.weight")
        if len(table) > 1:
            rows = rows + table.shape[1] * torch.arange(len(table), device=rows.device).view(-1, *[1] * (rows.ndim - 1))
        return table.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, table.shape[-1])


def no_dropout(x: Tensor) -> Tensor:
    return x


class KeyedDropout:
    """Dropout on (C, rows, columns) in which a client's masks depend on its key alone, and not on the batch."""

    def __init__(self, keys: np.ndarray, p: float) -> None:
        self._keys, self._p, self._calls = torch.as_tensor(keys), p, 0

    def seeds(self) -> list[int]:
        """A new seed for each client, for modules that draw their own random numbers."""
        self._calls += 1
        return [key + self._calls for key in self._keys.tolist()]

    def __call__(self, x: Tensor) -> Tensor:
        self._calls += 1
        if self._keys.device != x.device:
            self._keys = to_device(self._keys, x.device)
        return keyed_dropout(x, self._keys, self._calls, self._p) if self._p else x


def _softmax_attention(query: Tensor, key: Tensor, value: Tensor, drop: Drop) -> Tensor:
    later = torch.full(query.shape[1:2] * 2, -torch.inf, device=query.device).triu_(1)
    return drop((query @ key.mT / math.sqrt(query.shape[2]) + later).softmax(-1)) @ value


class SASRecMixer(nn.Module):
    """The original SASRec's block, whose residual starts from the normed queries."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_value, self.output = (nn.Linear(width, size) for size in (width, 2 * width, width))
        for projection in (self.query, self.key_value):  # As in nn.MultiheadAttention.
            nn.init.uniform_(projection.weight, -math.sqrt(1.5 / width), math.sqrt(1.5 / width))
        for projection in (self.query, self.key_value, self.output):
            nn.init.zeros_(projection.bias)

    def forward(self, w: ClientWeights, name: str, h: Tensor, drop: Drop) -> tuple[Tensor, Tensor]:
        normed = w.norm(f"{name}.before", h)
        key, value = w.linear(f"{name}.key_value", h).chunk(2, dim=-1)
        attended = _softmax_attention(w.linear(f"{name}.query", normed), key, value, drop)
        y = w.norm(f"{name}.after", normed + w.linear(f"{name}.output", attended))
        return y, y


class HSTUMixer(nn.Module):
    """HSTU (arXiv 2402.17152): attention with no softmax, and a learned bias for each distance."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.before, self.inner, self.after = (nn.LayerNorm(width) for _ in range(3))
        self.projection, self.output = nn.Linear(width, 4 * width), nn.Linear(width, width)
        self.distance = nn.Embedding(length, 1)
        nn.init.normal_(self.distance.weight, std=0.02)

    def forward(self, w: ClientWeights, name: str, h: Tensor, drop: Drop) -> tuple[Tensor, Tensor]:
        gate, value, query, key = F.silu(w.linear(f"{name}.projection", w.norm(f"{name}.before", h))).chunk(4, dim=-1)
        places = torch.arange(h.shape[1], device=h.device)
        bias = w.look_up(f"{name}.distance", (places[:, None] - places).abs().expand(len(h), -1, -1)).squeeze(-1)
        weights = F.silu(query @ key.mT + bias).tril() / self.distance.num_embeddings
        h = h + w.linear(f"{name}.output", drop(w.norm(f"{name}.inner", weights @ value) * gate))
        return h, w.norm(f"{name}.after", h)


def _rotated(x: Tensor) -> Tensor:
    half = x.shape[2] // 2
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * 1e4 ** (-torch.arange(half, device=x.device) / half)
    a, b, rest = x.split([half, half, x.shape[2] % 2], dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos(), rest], dim=-1)


class LLaMAMixer(nn.Module):
    """LLaMA (arXiv 2302.13971): RMS norms, rotary positions and no biases."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.before, self.after = nn.RMSNorm(width), nn.RMSNorm(width)
        self.projection, self.output = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, w: ClientWeights, name: str, h: Tensor, drop: Drop) -> tuple[Tensor, Tensor]:
        query, key, value = w.linear(f"{name}.projection", w.norm(f"{name}.before", h)).chunk(3, dim=-1)
        h = h + w.linear(f"{name}.output", _softmax_attention(_rotated(query), _rotated(key), value, drop))
        return h, w.norm(f"{name}.after", h)


class ClientFeedForward(nn.Module):
    """ReLU between two maps, or LLaMA's gated form. With `groups`, that many copies with equal initial values."""

    def __init__(self, width: int, inner: int, gated: bool, groups: int = 0) -> None:
        super().__init__()
        self.gated = gated
        self.up, self.down = nn.Linear(width, inner * (1 + gated), not gated), nn.Linear(inner, width, not gated)
        for layer in (self.up, self.down) if groups else ():
            for name, weight in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(torch.stack([weight.detach()] * groups)))

    def forward(self, w: ClientWeights, name: str, y: Tensor, drop: Drop, groups: Tensor | None = None) -> Tensor:
        hidden = w.linear(f"{name}.up", y, groups)
        if self.gated:
            gate, value = hidden.chunk(2, dim=-1)
            return w.linear(f"{name}.down", F.silu(gate) * value, groups)
        return drop(w.linear(f"{name}.down", drop(hidden).relu(), groups))


MIXERS = {"SASRec": SASRecMixer, "HSTU": HSTUMixer, "LLaMA": LLaMAMixer}

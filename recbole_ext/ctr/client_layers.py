"""Layers in which each of C clients has weights of its own, along a leading axis. A length of 1 there broadcasts."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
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
            return torch.addcmul(self(f"{name}.bias")[:, None], F.layer_norm(x, x.shape[-1:], eps=EPS), scale)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * scale

    def look_up(self, name: str, rows: Tensor) -> Tensor:
        """Rows (C, ...) of each client's table, as (C, ..., width)."""
        table = self(f"{name}.weight")
        if len(table) > 1:
            rows = rows + table.shape[1] * torch.arange(len(table), device=rows.device).view(-1, *[1] * (rows.ndim - 1))
        return table.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def no_dropout(x: Tensor) -> Tensor:
    return x


class KeyedDropout:
    """Dropout on (C, rows, columns) in which a client's masks depend on its key alone, and not on the batch."""

    def __init__(self, keys: np.ndarray, p: float) -> None:
        self._keys, self._p, self._calls = torch.as_tensor(keys), p, 0

    def __call__(self, x: Tensor) -> Tensor:
        self._calls += 1
        if self._keys.device != x.device:
            self._keys = to_device(self._keys, x.device)
        return keyed_dropout(x, self._keys, self._calls, self._p) if self._p else x

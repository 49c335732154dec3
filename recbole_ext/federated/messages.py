"""Everything that passes between the server and clients. Nothing else leaves a client.

A message from clients stands for C of them at once: each tensor has the client axis first.
"""

from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
BY_CLIENT = "for each client: "  # In a broadcast, this prefix marks a tensor with a private row for each client.


@dataclass(frozen=True)
class Broadcast:
    """What the server sends to the clients."""

    round: int
    tensors: Tensors


@dataclass(frozen=True)
class Upload:
    """What C clients send back after training."""

    clients: Tensor  # (C)
    updates: Tensors  # Shared weights, or changes to them.
    loss: Tensor  # (C)
    metadata: Tensors = field(default_factory=dict)  # What else the strategy reveals, such as groups.

    def __getitem__(self, rows: Tensor) -> "Upload":
        return Upload(self.clients[rows], select(self.updates, rows), self.loss[rows], select(self.metadata, rows))


@dataclass(frozen=True)
class Report:
    """Scores of held-out cases: a row for each case, or for each client."""

    values: Tensors


def size_in_bytes(message: Broadcast | Upload | Report) -> int:
    """The size of a message's tensors. For a broadcast, this counts what one client receives."""
    if isinstance(message, Broadcast):
        received = (value[0] if name.startswith(BY_CLIENT) else value for name, value in message.tensors.items())
        return sum(value.nbytes for value in received)
    parts = [getattr(message, part.name) for part in fields(message)]
    values = [value for part in parts for value in (part.values() if isinstance(part, dict) else [part])]
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def finite_rows(*parts: Tensors, like: Tensor) -> Tensor:
    """(C) which clients have only finite values, in `like` (C) and in every tensor of the parts."""
    sums = [value.reshape(len(like), -1).sum(1) for part in parts for value in part.values()]
    return torch.stack([like, *sums]).isfinite().all(0)


def select(tensors: Tensors, rows: int | Tensor) -> Tensors:
    """Index each tensor along the first axis."""
    return {name: value[rows] for name, value in tensors.items()}


def join(parts: list[Tensors]) -> Tensors:
    """Concatenate the tensors of the same name along the first axis."""
    return {name: torch.cat([part[name] for part in parts]) for name in (parts[0] if parts else ())}

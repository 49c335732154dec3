"""What passes between the server, the sites and their clients.

A client's upload and its report stay at its site. The server gets `Totals`, which are sums over clients. A message from
clients stands for C of them at once: each tensor has the client axis first.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
BY_CLIENT = "for each client: "  # In a broadcast, this prefix marks a tensor with a private row for each client.
SERVER_ONLY = "kept: "  # In the server's state, this prefix marks a tensor that is never broadcast.
# Among the sums of every round: the clients that answered, those whose numbers were finite, and what those sent.
ANSWERED, USED, LOSS, MEBIBYTES = "clients that answered", "clients used", "loss", "mebibytes"


@dataclass(frozen=True)
class Broadcast:
    """What the server sends to the clients."""

    round: int
    tensors: Tensors
    options: dict[str, str] = field(default_factory=dict)  # How to score, where that is not as the settings say.

    def size_in_bytes(self) -> int:
        """What one client receives."""
        return sum((x[0] if name.startswith(BY_CLIENT) else x).nbytes for name, x in self.tensors.items())


@dataclass(frozen=True)
class Upload:
    """What C clients have computed for the server in one round."""

    clients: Tensor  # (C)
    updates: Tensors  # Shared weights, or changes to them.
    loss: Tensor  # (C)
    metadata: Tensors = field(default_factory=dict)  # What else the strategy needs, such as groups.

    def __getitem__(self, rows: Tensor) -> "Upload":
        return Upload(self.clients[rows], select(self.updates, rows), self.loss[rows], select(self.metadata, rows))

    def size_in_bytes(self) -> int:
        return sum(x.nbytes for x in (self.clients, self.loss, *self.updates.values(), *self.metadata.values()))


class Totals:
    """All that the server learns from a round or from a scoring.

    `rows` is for the few things that cannot be summed, such as FedAli's prototypes. A site shuffles them.
    """

    def __init__(self, sums: Tensors | None = None, rows: Iterable[Tensors] = ()) -> None:
        self.sums, self.rows = sums or {}, list(rows)

    def add(self, sums: Tensors) -> None:
        """It takes the tensors over, and may later change them in place."""
        for name, value in sums.items():
            self.sums[name] = self.sums[name].add_(value) if name in self.sums else value

    def number(self, name: str) -> float:
        return float(self.sums.get(name, 0))

    def count(self, answered: int, used: int, loss: float | None, size: int) -> None:
        counts = {ANSWERED: answered, USED: used, MEBIBYTES: size / 2**20} | ({} if loss is None else {LOSS: loss})
        self.add({name: torch.tensor(value, dtype=torch.float64) for name, value in counts.items()})

    def admit(self, upload: Upload) -> Upload:
        """Counts the upload, and returns it without the clients that sent NaN or infinity."""
        finite = finite_rows(upload.updates | upload.metadata) & upload.loss.isfinite()
        self.count(len(finite), int(finite.sum()), upload.loss[finite].double().sum().item(), upload.size_in_bytes())
        return upload if finite.all() else upload[finite]


@dataclass(frozen=True)
class Report:
    """Scores of held-out cases: a row for each case, or for each client."""

    values: Tensors


def finite_rows(tensors: Tensors) -> Tensor:
    """(C) which clients have only finite values. Without any tensor, it is a single True."""
    sums = [value.unsqueeze(-1).flatten(1).sum(1) for value in tensors.values()]
    return torch.stack(sums).isfinite().all(0) if sums else torch.tensor(True)


def select(tensors: Tensors, rows: int | Tensor) -> Tensors:
    """Index each tensor along the first axis."""
    return {name: value[rows] for name, value in tensors.items()}


def join(parts: Sequence[Tensors]) -> Tensors:
    """Concatenate the tensors of the same name along the first axis."""
    return {name: torch.cat([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def stack(rows: Sequence[Tensors]) -> Tensors:
    """Give the tensors of the same name a new first axis."""
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

"""What the round loop asks of an algorithm and of a transport, and the messages that pass between them.

Nothing else leaves a client. A message from clients stands for C of them at once: each tensor has the client axis
first.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.data.dataset import Split
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import RunData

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


class Aggregation(Protocol):
    """One round's running sums, so that the server never holds all uploads."""

    def add(self, upload: Upload) -> None: ...

    def finish(self) -> tuple[Tensors, dict[str, Any]]:
        """The server's next state, and what to log."""


class Strategy(Protocol):
    """A federated algorithm: what the server and the clients compute, and how their scores are reported."""

    reports_last_round: bool  # Whether a result has the test scores of the last round, beside those of the best.
    n_clients: int
    n_targets: int  # How many training examples all clients together use in a round.
    trainable: np.ndarray  # The clients that have training data, in an order that batches well.

    @property
    def model(self) -> nn.Module: ...
    @property
    def data(self) -> RunData: ...
    def prepare(self, run: Run, progress: Progress) -> None:
        """Work that comes before the first round, such as pre-training."""

    # On the server.

    def initial_server(self) -> Tensors: ...

    def broadcast(self, server: Tensors, round_: int) -> Broadcast: ...

    def aggregation(self, server: Tensors, round_: int) -> Aggregation: ...

    def score(self, reports: list[Report]) -> dict[str, float]: ...

    def describe(self, reports: list[Report], part: Split, clients: list[str] | None = None) -> dict[str, Any]:
        """The scores with their protocol. `clients` are the names that the server gives to those of real sites."""

    def calibrated(self, valid: Callable[[], list[Report]], test: list[Report]) -> dict[str, Any]:
        """Any test scores that need a fit on the validation cases, which `valid` reports."""

    def details(self, history: list[dict[str, Any]]) -> dict[str, Any]: ...
    def save_cases(self, reports: list[Report], run: Run) -> None: ...

    # On clients. `private` has their state, with the client axis first.

    def initial_private(self) -> Tensors:
        """One client's private state, with no client axis."""

    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors) -> tuple[Upload, Tensors]: ...

    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report: ...

    def outgoing(self, reports: list[Report]) -> Report:
        """The part of a site's reports that may be sent to the server. `score` must accept it too."""


class Engine(Protocol):
    """Where the clients run, and how messages reach them."""

    def train(self, broadcast: Broadcast, clients: np.ndarray) -> Iterator[Upload]:
        """The uploads of those clients that answer."""

    def report(self, broadcast: Broadcast, part: Split) -> list[Report]: ...

    def keep(self, round_: int) -> None:
        """Keep the clients' state of this round. It is the best so far, so it may be restored later."""

    def snapshot(self) -> Tensors:
        """What a checkpoint must hold to bring the clients back."""

    def restore(self, snapshot: Tensors) -> None: ...


def client_keys(seed: int, round_: int, clients: np.ndarray, purpose: int = 0) -> np.ndarray:
    """(C) int64 seeds that depend on nothing but their arguments, so that every engine draws the same numbers."""
    sequences = (np.random.SeedSequence([seed, round_, client, purpose]) for client in clients)
    states = [sequence.generate_state(1, np.uint64) for sequence in sequences]
    return (np.concatenate(states) >> np.uint64(2)).astype(np.int64)

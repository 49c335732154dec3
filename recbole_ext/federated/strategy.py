"""What the round loop asks of an algorithm and of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.data.dataset import Split
from recbole_ext.federated.messages import SERVER_ONLY, Broadcast, Report, Tensors, Totals
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import RunData

MOMENTS = SERVER_ONLY + "moments of "  # (2, ...) those of the server's Adam, for one weight.
Reports = Callable[..., list[Report]]  # From a part, and from keywords that become the broadcast's options.


class Strategy(ABC):
    """A federated algorithm: what the server and the clients compute, and how their scores are reported."""

    reports_last_round = False  # Whether a result has the test scores of the last round, beside those of the best.
    one_by_one = False  # Whether it computes one client at a time, so that several processes are faster than threads.
    not_at_sites: str | None = None  # Why the server would need more of real sites than their totals.
    model: nn.Module
    data: RunData
    n_clients: int
    n_targets: int  # How many training examples all clients together use in a round.
    trainable: np.ndarray  # The clients that have training data, in an order that batches well.

    def prepare(self, run: Run, progress: Progress) -> None:  # noqa: B027
        """Work that comes before the first round, such as pre-training."""

    # On the server.

    @abstractmethod
    def initial_server(self) -> Tensors: ...

    def broadcast(self, server: Tensors, round_: int) -> Broadcast:
        return Broadcast(round_, {name: value for name, value in server.items() if not name.startswith(SERVER_ONLY)})

    @abstractmethod
    def next_server(
        self, server: Tensors, totals: Totals, round_: int, validate: Callable[[Tensors], Tensors] | None
    ) -> tuple[Tensors, dict[str, Any]]:
        """The server's state after a round, and what to log. `validate` gives the validation tally of any state."""

    @abstractmethod
    def score_tally(self, tally: Tensors) -> dict[str, float]: ...

    @abstractmethod
    def describe_tally(self, tally: Tensors, part: Split) -> dict[str, Any]:
        """The scores with their protocol, as far as sums over all clients give them."""

    @abstractmethod
    def details(self, history: list[dict[str, Any]]) -> dict[str, Any]: ...

    # At a site. `private` has the state of its clients, with the client axis first.

    @abstractmethod
    def initial_private(self) -> Tensors:
        """One client's private state, with no client axis."""

    @abstractmethod
    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, totals: Totals) -> Tensors:
        """Adds the clients' uploads to `totals`, and returns their new private state."""

    @abstractmethod
    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report: ...

    @abstractmethod
    def tally(self, reports: list[Report]) -> Tensors:
        """Sums and histograms, which say nothing of who had which case. Those of several sites add up."""

    def score(self, reports: list[Report]) -> dict[str, float]:
        return self.score_tally(self.tally(reports))

    @abstractmethod
    def describe(self, reports: list[Report], part: Split) -> dict[str, Any]:
        """The scores with their protocol."""

    def further_scores(self, test: list[Report], reports: Reports) -> dict[str, Any]:
        """Test scores that need more `reports` than those of the `test`."""
        return {}

    @abstractmethod
    def save_cases(self, reports: list[Report], run: Run) -> None: ...


class Engine(Protocol):
    """Where the clients run, and how messages reach them."""

    def train(self, broadcast: Broadcast, clients: np.ndarray, advance: Callable[[float], None]) -> Totals:
        """Of those clients that answer. `advance` takes the number of clients that are newly done."""

    def tally(self, broadcast: Broadcast, part: Split) -> Tensors: ...

    def score(self, broadcast: Broadcast, part: Split) -> dict[str, float]: ...

    def absent(self) -> list[str]:
        """The sites that the latest totals, tally or score lacks."""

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


def adam_step(
    moments: Tensor, gradient: Tensor, rate: float, round_: int, betas: tuple[float, float], eps: float
) -> tuple[Tensor, Tensor]:
    """The server's Adam (FedAdam, Reddi et al., ICLR 2021): the new moments (2, ...), and the step."""
    first, second = moments[0].lerp(gradient, 1 - betas[0]), moments[1].lerp(gradient.square(), 1 - betas[1])
    size = (second / (1 - betas[1] ** round_)).sqrt() + eps
    return torch.stack([first, second]), -rate * first / (1 - betas[0] ** round_) / size

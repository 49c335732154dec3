"""FedAvg (McMahan et al., AISTATS 2017), and the base of the other sensing strategies.

A client's private state is its model after its last training. The client's scores come from that model.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.data.dataset import Split
from recbole_ext.display import csv_text
from recbole_ext.federated.privacy import clipped, expected_uploads, guarantee, with_gaussian_noise, with_laplace_noise
from recbole_ext.federated.settings import PrivacySettings, protections
from recbole_ext.federated.strategy import Aggregation, Broadcast, Report, Tensors, Upload, client_keys, join, select
from recbole_ext.files import write_atomically
from recbole_ext.ops.layout import to_device
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import load_weights, save_weights, snapshot
from recbole_ext.runs.folder import Run
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.alp import ALP
from recbole_ext.sensing.models.network import Network
from recbole_ext.sensing.models.pretraining import pretrain
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies import scoring
from recbole_ext.sensing.task import CONFUSION, PRETRAINED

SAMPLES, CLIENTS = "samples", "clients"  # Among the metadata: (C) how many each client trained on, and its index.
TRAINED = "has trained"  # In the private state. Until it has, a client answers with the server's weights.
_ADAM_EPS = 1e-7
_SAMPLES_AT_ONCE = 256
# What the privacy guarantee does not cover.
_POOLED_STATISTICS = "the mean and standard deviation of all training samples, which are treated as public"
_SEVERAL_CLIENTS = "a person as a whole, if their positions or devices are separate clients"

Penalty = Callable[[Tensor, Tensor], Tensor]  # From a batch's features (B, D) and rows (B) to a term of the loss.


class WeightedAveraging:
    """One round's mean of the uploads, weighted by the clients' numbers of training samples."""

    def __init__(self, server: Tensors, combine: Callable[[Tensors, Tensors], Tensors]) -> None:
        """`combine` takes the averaged state and all the uploads' metadata, and returns what else changes."""
        self._server, self._combine = server, combine
        self._sums: Tensors = {}
        self._metadata: list[Tensors] = []

    def add(self, upload: Upload) -> None:
        if len(upload.clients):
            self._metadata.append(upload.metadata | {CLIENTS: upload.clients})
            for name, value in upload.updates.items():
                weighted = torch.tensordot(upload.metadata[SAMPLES].double(), value.double(), 1)
                self._sums[name] = weighted + self._sums.get(name, 0)

    def finish(self) -> tuple[Tensors, dict[str, Any]]:
        if not self._metadata:
            return self._server, {}
        order = torch.cat([part[CLIENTS] for part in self._metadata]).argsort()  # Not that of their arrival.
        names = list(self._metadata[0])
        metadata = {name: torch.cat([part.pop(name) for part in self._metadata])[order] for name in names}
        server = self._server | {name: (total / metadata[SAMPLES].sum()).float() for name, total in self._sums.items()}
        return server | self._combine(server, metadata), {}


@dataclass(frozen=True)
class ClientContext:
    """What one client has in one round: the server's message, its private state, and its training samples."""

    client: int
    broadcast: Broadcast
    private: Tensors
    x: Tensor
    y: Tensor


class FedAvg:
    """Clients train the whole network, and the server averages their weights by their numbers of samples."""

    has_global = True  # Does the server hold a whole model?
    reports_last_round = True

    def __init__(self, settings: SensingSettings, data: Samples, device: torch.device) -> None:
        self.data, self.settings, self.device = data, settings, device
        self.model = Network(settings, data.shape, len(data.classes), self.alignment_layer).to(device)
        self.weights = self.model.state_dict()  # Views of the one network, which serves every client in turn.
        self.n_clients, self.n_targets = len(data.client_names), len(data.training_rows())
        self.trainable = np.unique(data.clients[data.training_rows()])
        self._initial = {name: value.clone() for name, value in self.weights.items()}

    # What a strategy may change.

    def alignment_layer(self, block: int) -> ALP | None:
        return None

    def is_shared(self, name: str) -> bool:
        """Is this weight uploaded and averaged?"""
        return True

    def starting_weights(self, context: ClientContext) -> Tensors:
        return context.private | self._shared(context.broadcast.tensors)

    def penalty(self, context: ClientContext) -> Penalty | None:
        """An extra term of the client's loss. The network holds the starting weights when this is called."""
        return None

    def fit(self, context: ClientContext) -> Tensor:
        """Train the network, and return the mean loss."""
        epochs, rate = self.settings["local_epochs"], self.settings["learning_rate"]
        return self.train_locally(context, self.model, epochs, rate, self.penalty(context))

    def metadata(self, context: ClientContext) -> Tensors:
        """What a trained client sends beside its shared weights."""
        return {}

    def combine(self, server: Tensors, metadata: Tensors) -> Tensors:
        """The parts of the server's state that are computed from all the clients' metadata."""
        return {}

    def averaged_metadata(self) -> dict[str, str]:
        """Maps metadata that is clipped with the weights, and averaged with them under noise, to the server's name."""
        return {}

    def unit_of_change(self, name: str) -> float:
        """A change of this tensor of the server is divided by this number before clipping and noise."""
        return 1.0

    def global_weights(self, server: Tensors) -> Tensors:
        return server

    def training_rows(self, client: int) -> np.ndarray:
        return self.data.rows(Split.TRAIN, client)

    # On the server.

    def prepare(self, run: Run, progress: Progress) -> None:
        if self.settings["pretrain_epochs"]:
            if not (path := run.folder / PRETRAINED).exists():
                pretrain(self.model, self.data, self.settings, progress)
                save_weights(path, snapshot(self.model))
            load_weights(path, self.model)
            self._initial = {name: value.clone() for name, value in self.weights.items()}

    def _shared(self, weights: Tensors) -> Tensors:
        return {name: weights[name] for name in self.weights if self.is_shared(name)}

    def _changes(self, server: Tensors, upload: Upload) -> Tensors:
        """(C, ...) how far each client's upload is from the server's state."""
        sent = upload.updates | {name: upload.metadata[own] for own, name in self.averaged_metadata().items()}
        return {name: (value - server[name]) / self.unit_of_change(name) for name, value in sent.items()}

    def _moved(self, server: Tensors, changes: Tensors) -> Tensors:
        return {name: server[name] + change * self.unit_of_change(name) for name, change in changes.items()}

    def initial_server(self) -> Tensors:
        return self._shared(self._initial)

    def broadcast(self, server: Tensors, round_: int) -> Broadcast:
        return Broadcast(round_, server)

    def aggregation(self, server: Tensors, round_: int) -> Aggregation:
        if self.settings["noise_multiplier"]:
            expected = expected_uploads(self.settings, len(self.trainable))
            return NoisyAveraging(server, self._changes, self._moved, expected, self.settings)
        return WeightedAveraging(server, self.combine)

    def score(self, reports: list[Report]) -> dict[str, float]:
        return scoring.scores(reports, self.settings)

    def describe(self, reports: list[Report], part: Split, clients: list[str] | None = None) -> dict[str, Any]:
        return scoring.describe(reports, self.data, self.settings, part, clients or self.data.client_names)

    def calibrated(self, valid: Callable[[], list[Report]], test: list[Report]) -> dict[str, Any]:
        return {}

    def details(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        details: dict[str, Any] = {"parameters": sum(weight.numel() for weight in self.model.parameters())}
        if protections(self.settings):
            pooled = [] if self.settings["flower_address"] else [_POOLED_STATISTICS]
            details["privacy"] = guarantee(self.settings, history, "client", [*pooled, _SEVERAL_CLIENTS])
        return details

    def save_cases(self, reports: list[Report], run: Run) -> None:
        rows = scoring.confusion_rows(reports, self.data.client_names, self.data.classes)
        write_atomically(run.folder / CONFUSION, csv_text(rows))

    # On clients.

    def initial_private(self) -> Tensors:
        return self._initial | {TRAINED: torch.zeros((), device=self.device)}

    def load(self, weights: Tensors) -> None:
        for name in self.weights.keys() & weights.keys():
            self.weights[name].copy_(weights[name])

    def client_weights(self, server: Tensors, private: Tensors) -> Tensors:
        return server | private if private.get(TRAINED) else private | self.global_weights(server)

    @torch.no_grad()
    def features(self, x: Tensor) -> Tensor:
        """(N, D) without dropout."""
        return torch.cat([self.model.eval().features(part) for part in x.split(_SAMPLES_AT_ONCE)])

    def train_locally(
        self, context: ClientContext, part: nn.Module, epochs: int, rate: float, penalty: Penalty | None
    ) -> Tensor:
        """Train one part of the network with a new Adam optimiser, and return the mean loss."""
        self.model.train().requires_grad_(False)
        optimizer = torch.optim.Adam(part.requires_grad_().parameters(), rate, eps=_ADAM_EPS, fused=True)
        total = torch.zeros((), device=self.device)
        for rows in self._batches(len(context.y), epochs):
            features = self.model.features(context.x[rows])
            loss = F.cross_entropy(self.model.head(features), context.y[rows])
            loss = loss + penalty(features, rows) if penalty else loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(rows)
        return total / (epochs * len(context.y))

    def _batches(self, count: int, epochs: int) -> Iterable[Tensor]:
        """The batches have nearly equal sizes, because Adam would take a full step on a last batch of one sample."""
        for _ in range(epochs):
            order = to_device(torch.randperm(count), self.device)
            yield from order.tensor_split(-(-count // self.settings["train_batch_size"]))

    def _fit_from_start(self, context: ClientContext) -> Tensor:
        key = client_keys(self.settings["seed"], context.broadcast.round, np.array([context.client]))[0]
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(int(key))
            self.load(self.starting_weights(context))
            return self.fit(context)

    def fit_new_client(self, broadcast: Broadcast, x: Tensor, y: Tensor, epochs: int, rate: float) -> Tensors:
        """The weights of a client that joins after the last round, and trains once on normalised samples `x`."""
        private = self.client_weights(broadcast.tensors, self.initial_private())
        self.settings = self.settings | {"local_epochs": epochs, "learning_rate": rate}
        self._fit_from_start(ClientContext(0, broadcast, private, x, y))
        return snapshot(self.model)

    def _train_one(self, broadcast: Broadcast, client: int, private: Tensors) -> tuple[Tensors, Tensors, Tensor]:
        rows = self.training_rows(client)
        x, y = scoring.inputs(self.model, self.data, rows), torch.from_numpy(self.data.y[rows]).to(self.device)
        context = ClientContext(client, broadcast, private, x, y)
        loss = self._fit_from_start(context)
        weights = {name: value.clone() for name, value in self.weights.items()} | {TRAINED: torch.ones_like(loss)}
        return weights, self.metadata(context) | {SAMPLES: y.new_tensor(len(y))}, loss

    def _protected(self, server: Tensors, upload: Upload) -> Upload:
        """The upload after its change of the server's state has got Laplace noise and been clipped."""
        changes = with_laplace_noise(self._changes(server, upload), self.settings["laplace_noise"])
        sent = self._moved(server, clipped(changes, self.settings["clip_update"]))
        metadata = upload.metadata | {own: sent.pop(name) for own, name in self.averaged_metadata().items()}
        return replace(upload, updates=sent, metadata=metadata)

    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors) -> tuple[Upload, Tensors]:
        results = [self._train_one(broadcast, client, select(private, row)) for row, client in enumerate(clients)]
        each_weights, metadata, losses = zip(*results, strict=True)
        weights, indices = _stacked(each_weights), torch.as_tensor(clients, device=self.device)
        upload = Upload(indices, self._shared(weights), torch.stack(losses), _stacked(metadata))
        if protections(self.settings):
            upload = self._protected(broadcast.tensors, upload)
        return upload, {name: weights[name] for name in private}

    def _confusion(self, rows: np.ndarray) -> np.ndarray:
        return scoring.confusion_of(self.model, self.data, rows, self.settings["eval_seed"])

    def _matrices(self, server: Tensors, client: int, private: Tensors, part: Split) -> dict[str, np.ndarray]:
        data, unseen, nothing = self.data, self.data.unseen[client], np.empty(0, np.int64)
        own, others = data.rows(part, client), data.pooled_rows(part, unseen=True)
        by_client = {"personalization": own, "generalization": data.pooled_rows(part), "unseen_generalization": others}
        self.load(self.client_weights(server, private))
        matrices = {name: self._confusion(nothing if unseen else rows) for name, rows in by_client.items()}
        if self.has_global:
            self.load(self.global_weights(server))
            matrices["global"] = self._confusion(nothing if unseen else own)
            matrices["unseen_global"] = self._confusion(own if unseen else nothing)
        return matrices

    def _report_one(self, server: Tensors, client: int, private: Tensors, part: Split) -> Tensors:
        matrices = self._matrices(server, client, private, part)
        if part == Split.TEST and any(alp.matching == "sinkhorn" for alp in self.model.alps):
            self.model.match_by("cosine")
            again = self._matrices(server, client, private, part)
            self.model.match_by("sinkhorn")
            matrices |= {scoring.COSINE + name: value for name, value in again.items()}
        return {name: torch.from_numpy(value) for name, value in matrices.items()} | {"client": torch.tensor(client)}

    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report:
        """A confusion matrix for each client and score."""
        each = [self._report_one(broadcast.tensors, c, select(private, row), part) for row, c in enumerate(clients)]
        return Report(_stacked(each))

    def outgoing(self, reports: list[Report]) -> Report:
        return Report(join([report.values for report in reports]))


def _stacked(rows: Sequence[Tensors]) -> Tensors:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


class NoisyAveraging:
    """One round's unweighted sum of clipped changes, with Gaussian noise, over the expected number of uploads.

    Nothing else in an upload reaches the server's state, and a round with no uploads gets its noise too.
    """

    def __init__(
        self,
        server: Tensors,
        changes: Callable[[Tensors, Upload], Tensors],
        moved: Callable[[Tensors, Tensors], Tensors],
        expected: float,
        settings: PrivacySettings,
    ) -> None:
        """`changes` turns an upload into each client's change of the server's state, and `moved` applies a change."""
        self._server, self._changes, self._moved = server, changes, moved
        self._expected, self._settings = expected, settings
        self._sums = {name: torch.zeros_like(value) for name, value in server.items()}

    def add(self, upload: Upload) -> None:
        # A site can override its settings, so the guarantee does not rely on the clients' own clipping.
        for name, change in clipped(self._changes(self._server, upload), self._settings["clip_update"]).items():
            self._sums[name] += change.sum(0)

    def finish(self) -> tuple[Tensors, dict[str, Any]]:
        sums = with_gaussian_noise(self._sums, self._settings)
        return self._moved(self._server, {name: total / self._expected for name, total in sums.items()}), {}

"""FedAvg (McMahan et al., AISTATS 2017), and the base of every sensing strategy that trains by gradient.

A client's private state is its model after its last training. The client's scores come from that model.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.data.dataset import Split
from recbole_ext.errors import BadModel, BadSetting, quoted
from recbole_ext.federated.messages import Broadcast, Report, Tensors, Totals, Upload, select, stack
from recbole_ext.federated.privacy import clipped, expected_uploads, guarantee, with_gaussian_noise, with_laplace_noise
from recbole_ext.federated.settings import protections
from recbole_ext.federated.strategy import MOMENTS, adam_step, client_keys
from recbole_ext.ops.layout import to_device
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import load_weights, save_weights, section, snapshot
from recbole_ext.runs.folder import Run
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.alp import ALP
from recbole_ext.sensing.models.convolutions import Convolutions
from recbole_ext.sensing.models.network import AnyEncoder, Network
from recbole_ext.sensing.models.pretraining import pretrain
from recbole_ext.sensing.models.transformer import Transformer
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies import scoring
from recbole_ext.sensing.strategies.base import ClassifierStrategy
from recbole_ext.sensing.task import PRETRAINED
from recbole_ext.user_models import importing

SAMPLES = "samples"  # Among the summands: how many a client trained on.
TRAINED = "has trained"  # In the private state. Until it has, a client answers with the server's weights.
_UPLOADS, _SUMMANDS = "uploads/", "summands/"  # Among the totals.
_ADAM_EPS, _SERVER_BETAS, _SERVER_EPS = 1e-7, (0.9, 0.99), 1e-6
_NEW_CLIENT_EPOCHS = 50
_FINE_TUNING = 10  # A trained model is tuned at a rate this many times lower than the run's, or it forgets too much.
# What the privacy guarantee does not cover.
_POOLED_STATISTICS = "the mean and standard deviation of all training samples, which are treated as public"
_SEVERAL_CLIENTS = "a person as a whole, if their positions or devices are separate clients"

Penalty = Callable[[Tensor, Tensor], Tensor]  # From a batch's features (B, D) and rows (B) to a term of the loss.


@dataclass(frozen=True)
class ClientContext:
    """What one client has in one round: the server's tensors, its private state, and its training samples."""

    client: int
    round: int
    server: Tensors
    private: Tensors
    x: Tensor
    y: Tensor


class FedAvg(ClassifierStrategy):
    """Clients train the whole network, and the server averages their weights by their numbers of samples.

    This is `recbole_ext.SensingStrategy`. docs/own-federated.md describes its hooks.
    """

    reports_last_round = one_by_one = True

    def __init__(self, settings: SensingSettings, data: Samples, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.parameters = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        self.initial_weights = self._copied(self.weights)
        if (used := protections(settings)) and type(self).summands is not FedAvg.summands:
            reason = "its summands are not clipped and get no noise"
            raise BadSetting(f"{settings['model']} cannot honour {', '.join(used)}, because {reason}.", invalid=used)

    # The hooks of a client, in the order in which a round calls them.

    def is_shared(self, name: str) -> bool:
        """Is this weight uploaded and averaged?"""
        return True

    def initial_private(self) -> Tensors:
        return self.initial_weights | {TRAINED: torch.zeros((), device=self.device)}

    def starting_weights(self, context: ClientContext) -> Tensors:
        return context.private | self._shared(context.server)

    def penalty(self, context: ClientContext) -> Penalty | None:
        """An extra term of the client's loss. The network holds the starting weights when this is called."""
        return None

    def before_step(self, context: ClientContext) -> None:
        """The gradients of a batch are in `parameters`, and may be changed."""

    def fit(self, context: ClientContext) -> Tensor:
        """Trains the network, and returns the mean loss."""
        return self.train_locally(context, self.penalty(context))

    def uploads(self, context: ClientContext) -> Tensors:
        """What the server averages, under the names that it has there."""
        return self._shared(self.weights)

    def summands(self, context: ClientContext) -> Tensors:
        """What the server needs beside that. It gets only their sums over the clients."""
        return {}

    def remember(self, context: ClientContext) -> Tensors:
        """The parts of the private state that change. The weights among them are the client's own model."""
        return self.weights

    # The hooks of the server.

    def initial_server(self) -> Tensors:
        shared = self._shared(self.initial_weights)
        return shared | {MOMENTS + name: x.new_zeros(2, *x.shape) for name, x in shared.items() if self._by_sgd(name)}

    def combine(self, server: Tensors, sums: Tensors) -> Tensors:
        """The parts of the server's state that change beside the averaged weights. `sums` has `samples` too."""
        return {}

    # Hooks for the few built-in strategies that need more.

    def alignment_layer(self, block: int, width: int) -> ALP | None:
        return None

    def rows(self, upload: Upload) -> Tensors:
        """What the server needs of each client, and cannot have as a sum."""
        return {}

    def combine_rows(self, server: Tensors, rows: list[Tensors]) -> Tensors:
        return {}

    def unit_of_change(self, name: str) -> float:
        """A change of this tensor of the server is divided by this number before clipping and noise."""
        return 1.0

    def training_rows(self, client: int) -> np.ndarray:
        return self.data.rows(Split.TRAIN, client)

    # For hooks to call.

    def client_weights(self, server: Tensors, private: Tensors) -> Tensors:
        """A client's own model."""
        return server | private if private.get(TRAINED) else private | self.global_weights(server)

    def train_locally(
        self,
        context: ClientContext,
        penalty: Penalty | None = None,
        *,
        part: nn.Module | None = None,
        epochs: int | None = None,
        speed: float = 1.0,
    ) -> Tensor:
        """Trains the network or a `part` of it, at `speed` times the usual rates. Returns the mean loss."""
        chosen, epochs = {*(part or self.model).parameters()}, epochs or self.settings["local_epochs"]
        for value in self.parameters.values():
            value.requires_grad_(value in chosen).grad = None
        optimizers = self._optimizers(speed * self._decay(context.round))
        self.model.train()
        total, smoothing = torch.zeros((), device=self.device), self.settings["label_smoothing"]
        for rows in self._batches(len(context.y), epochs):
            features = self.model.features(context.x[rows])
            loss = F.cross_entropy(self.model.head(features), context.y[rows], label_smoothing=smoothing)
            loss = loss + penalty(features, rows) if penalty else loss
            loss.backward()
            self.before_step(context)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.detach() * len(rows)
        return total / (epochs * len(context.y))

    # Training on a client.

    def build_network(self) -> Network:
        if (name := self.settings["network"]) == "transformer":
            return Transformer(self.settings, self.data, self.alignment_layer)
        kind = Convolutions if name == "convolutions" else importing.import_class(name)
        return AnyEncoder(kind, self.settings, self.data, self.alignment_layer)

    def prepare(self, run: Run, progress: Progress) -> None:
        if self.settings["pretrain_epochs"] and isinstance(self.model, Transformer):
            if not (path := run.folder / PRETRAINED).exists():
                pretrain(self.model, self.data, self.settings, progress)
                save_weights(path, snapshot(self.model))
            load_weights(path, self.model)
            self.initial_weights = self._copied(self.weights)

    @staticmethod
    def _copied(tensors: Tensors) -> Tensors:
        return {name: value.detach().clone() for name, value in tensors.items()}

    def _shared(self, weights: Tensors) -> Tensors:
        return {name: weights[name] for name in self.weights if self.is_shared(name)}

    def _by_sgd(self, name: str) -> bool:
        """Whether clients train this weight by SGD, and the server by Adam. Clients train the others by Adam."""
        return self.settings["server_adam"] and name in self.parameters and self.is_shared(name)

    def _decay(self, round_: int) -> float:
        """It does not depend on `rounds`, so a lengthened run equals one that was always that long."""
        return min(1.0, (self.settings["lr_decay_round"] or round_) / round_)

    def _optimizers(self, factor: float) -> list[torch.optim.Optimizer]:
        trained = {name: value for name, value in self.parameters.items() if value.requires_grad}
        found: list[torch.optim.Optimizer] = []
        if by_sgd := [value for name, value in trained.items() if self._by_sgd(name)]:
            found.append(torch.optim.SGD(by_sgd, factor * self.settings["local_learning_rate"], foreach=True))
        if by_adam := [value for name, value in trained.items() if not self._by_sgd(name)]:
            found.append(torch.optim.Adam(by_adam, factor * self.settings["learning_rate"], eps=_ADAM_EPS, fused=True))
        return found

    def _batches(self, count: int, epochs: int) -> Iterable[Tensor]:
        """The batches have nearly equal sizes, because a last batch of one sample would get a full step."""
        for _ in range(epochs):
            order = to_device(torch.randperm(count), self.device)
            yield from order.tensor_split(-(-count // self.settings["train_batch_size"]))

    def _client_round(self, context: ClientContext) -> tuple[Tensor, Tensors, Tensors, Tensors]:
        """The client's loss, uploads, summands and private state."""
        key = client_keys(self.settings["seed"], context.round, np.array([context.client]))[0]
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(int(key))
            self.load(self.starting_weights(context))
            loss = self.fit(context)
            uploads, summands = self._copied(self.uploads(context)), self._copied(self.summands(context))
            changed = self._copied(self.remember(context)) | {TRAINED: torch.ones_like(loss)}
        if lost := sorted(changed.keys() - context.private.keys() - self.weights.keys() - {TRAINED}):
            raise BadModel(f"`remember` gives {quoted(lost[0])}, so `initial_private` must give it too.")
        return loss, uploads, summands | {SAMPLES: context.y.new_tensor(len(context.y))}, context.private | changed

    def fit_new_client(
        self, server: Tensors, round_: int, x: Tensor, y: Tensor, epochs: int | None, rate: float | None
    ) -> tuple[Tensors, dict[str, Any]]:
        """It trains as in one more round, but longer, and by Adam alone."""
        usual = self.settings["learning_rate"] / (_FINE_TUNING if self.has_global else 1)
        how: Any = {"local_epochs": epochs or _NEW_CLIENT_EPOCHS, "learning_rate": rate or float(f"{usual:.6g}")}
        private = self.client_weights(server, self.initial_private())
        self.settings = self.settings | how | {"server_adam": False, "lr_decay_round": None}
        self.load(self._client_round(ClientContext(0, round_, server, private, x, y))[3])
        return snapshot(self.model), {"epochs": how["local_epochs"], "learning_rate": how["learning_rate"]}

    def upload(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors) -> tuple[Upload, Tensors]:
        """The clients' upload, and their new private state."""
        results, server = [], broadcast.tensors
        for row, client in enumerate(clients):
            rows = self.training_rows(client)
            x, y = scoring.inputs(self.model, self.data, rows), torch.from_numpy(self.data.y[rows]).to(self.device)
            results.append(
                self._client_round(ClientContext(client, broadcast.round, server, select(private, row), x, y))
            )
        losses, uploads, summands, states = zip(*results, strict=True)
        upload = Upload(to_device(clients, self.device), stack(uploads), torch.stack(losses), stack(summands))
        if protections(self.settings):
            changes = with_laplace_noise(self._changes(server, upload), self.settings["laplace_noise"])
            upload = replace(upload, updates=self._moved(server, clipped(changes, self.settings["clip_update"])))
        return upload, {name: torch.stack([state[name] for state in states]) for name in private}

    # Summing at a site, and the server's step.

    def _changes(self, server: Tensors, upload: Upload) -> Tensors:
        """(C, ...) how far each client's upload is from the server's state."""
        return {name: (value - server[name]) / self.unit_of_change(name) for name, value in upload.updates.items()}

    def _moved(self, server: Tensors, changes: Tensors) -> Tensors:
        return {name: server[name] + change * self.unit_of_change(name) for name, change in changes.items()}

    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, totals: Totals) -> Tensors:
        """Under Gaussian noise a site sums the clipped changes without weights, and nothing else."""
        upload, trained = self.upload(broadcast, clients, private)
        if not len((upload := totals.admit(upload)).clients):
            return trained
        if self.settings["noise_multiplier"]:
            totals.add({_UPLOADS + name: x.sum(0) for name, x in self._changes(broadcast.tensors, upload).items()})
            return trained
        sizes = upload.metadata[SAMPLES].double()
        totals.add({_UPLOADS + name: torch.tensordot(sizes, x.double(), 1) for name, x in upload.updates.items()})
        totals.add({_SUMMANDS + name: x.double().sum(0) for name, x in upload.metadata.items()})
        totals.rows += [rows] if (rows := self.rows(upload)) else []
        return trained

    def _noisy_means(self, server: Tensors, sums: Tensors) -> Tensors:
        """A round with no uploads gets its noise too, so the names come from the hook and not from the sums."""
        nothing = torch.empty(0, device=self.device)
        names = self.uploads(ClientContext(0, 0, server, self.initial_private(), nothing, nothing))
        sums = {name: sums.get(name, torch.zeros_like(server[name])).float() for name in names}
        expected = expected_uploads(self.settings, len(self.trainable))
        return self._moved(server, {name: x / expected for name, x in with_gaussian_noise(sums, self.settings).items()})

    def next_server(
        self, server: Tensors, totals: Totals, round_: int, validate: Any
    ) -> tuple[Tensors, dict[str, Any]]:
        uploads, sums = section(totals.sums, _UPLOADS), section(totals.sums, _SUMMANDS)
        if self.settings["noise_multiplier"]:
            means = self._noisy_means(server, uploads)
        elif sums:
            means = {name: total / sums[SAMPLES] for name, total in uploads.items()}
        else:
            return server, {}
        new, decay = server | {name: mean.to(server[name]) for name, mean in means.items()}, self._decay(round_)
        for name in filter(self._by_sgd, means):
            gradient = ((server[name] - means[name]) / (decay * self.settings["local_learning_rate"])).to(server[name])
            key, rate = MOMENTS + name, decay * self.settings["learning_rate"]
            new[key], step = adam_step(server[key], gradient, rate, round_, _SERVER_BETAS, _SERVER_EPS)
            new[name] = server[name] + step
        changed = self.combine(new, sums) | (self.combine_rows(new, totals.rows) if totals.rows else {})
        if lost := sorted(changed.keys() - server.keys()):
            raise BadModel(f"`combine` gives {quoted(lost[0])}, so `initial_server` must give it too.")
        return new | {name: value.to(server[name]) for name, value in changed.items()}, {}

    # Scores.

    def weights_of(self, client: int, server: Tensors, private: Tensors) -> Tensors:
        return self.client_weights(server, private)

    def _report_one(self, server: Tensors, client: int, private: Tensors, part: Split) -> Tensors:
        of_client, of_server = scoring.scored_rows(self.data, client, part)
        models = [(self.client_weights(server, private), of_client)]
        matrices = {}
        for weights, scored in models + ([(self.global_weights(server), of_server)] if self.has_global else []):
            self.load(weights)
            for name, rows in scored.items():
                matrices[name] = scoring.confusion_of(self.model, self.data, rows, self.settings["eval_seed"])
        return {name: torch.from_numpy(value) for name, value in matrices.items()} | {"client": torch.tensor(client)}

    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report:
        each = [self._report_one(broadcast.tensors, c, select(private, row), part) for row, c in enumerate(clients)]
        return Report(stack(each))

    def details(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        details = super().details(history)
        if protections(self.settings):
            pooled = [] if self.settings["flower_address"] else [_POOLED_STATISTICS]
            details["privacy"] = guarantee(self.settings, history, "client", [*pooled, _SEVERAL_CLIENTS])
        return details


SensingStrategy = FedAvg

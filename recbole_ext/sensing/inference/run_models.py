"""The models that a sensing run holds, and the samples that they were trained on.

The clients that `recx personalize` adds have a file of their own. The federation's data, weights and scores are
therefore the same as without them.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from recbole_ext.federated.messages import select
from recbole_ext.runs.checkpoint import Weights, read_weights, save_weights, section
from recbole_ext.runs.folder import Run, explaining, reading
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.network import Network
from recbole_ext.sensing.strategies import scoring
from recbole_ext.sensing.task import ADDED, SensingTask

_STRETCH_VALUES, _LEAST_STEPS = 48, 4  # A stretch is long enough not to occur twice by chance.
_VALUES_AT_ONCE = 2**21
_ARRAYS = ("x", "y", "parts")


def _hashes(values: np.ndarray) -> np.ndarray:
    """(..., K) unsigned integers to (...). The sums wrap around."""
    factors = np.random.default_rng(0).integers(2**63, size=values.shape[-1], dtype=np.uint64) * 2 + 1
    hashes = values @ factors
    return hashes ^ (hashes >> 32)


def _step_hashes(x: np.ndarray, rows: np.ndarray, kind: np.dtype) -> Iterator[np.ndarray]:
    """(n, T) for each batch of these rows. An image's steps are its lines of pixels."""
    for batch in np.array_split(rows, len(rows) * x[0].size // _VALUES_AT_ONCE + 1):
        with np.errstate(over="ignore"):
            bits = x[batch].astype(kind).view(f"u{kind.itemsize}")
        yield _hashes(bits.reshape(len(batch), x.shape[1], x[0, 0].size))


def repeats(x: np.ndarray, known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(N) which samples of `x` equal one of `known[rows]` or, as windows, begin or end inside one.

    A stretch in which no value changes shows nothing: it may be padding, or a sensor that was off.
    """
    found = np.zeros(len(x), bool)
    if not len(x) or not len(rows):
        return found
    kind = np.dtype(np.float16 if np.float16 in (x.dtype, known.dtype) else np.float32)
    length = min(x.shape[1], max(_LEAST_STEPS, _STRETCH_VALUES // x.shape[-1])) if x.ndim == 3 else x.shape[1]
    steps = np.concatenate(list(_step_hashes(x, np.arange(len(x)), kind)))
    ends = np.stack([steps[:, :length], steps[:, -length:]])
    whole, probes, varies = _hashes(steps), _hashes(ends), (ends != ends[..., :1]).any(-1)
    for theirs in _step_hashes(known, rows, kind):
        stretches = _hashes(np.lib.stride_tricks.sliding_window_view(theirs, length, axis=1))
        found |= np.isin(whole, _hashes(theirs)) | (np.isin(probes, stretches) & varies).any(0)
    return found


@dataclass(frozen=True)
class AddedClient:
    """A client's whole model, its recording, and what `recx personalize` reported."""

    weights: Weights
    data: Samples
    record: dict[str, Any]


def one_client(trained: Samples, name: str, x: np.ndarray, y: np.ndarray, parts: np.ndarray) -> Samples:
    """New samples, with the run's classes and statistics."""
    clients, unseen = np.zeros(len(y), np.int64), np.zeros(1, bool)
    return replace(trained, x=x, y=y, parts=parts, clients=clients, unseen=unseen, client_names=[name])


def read_added(run: Run, trained: Samples) -> dict[str, AddedClient]:
    """By name, in the order in which they were added."""
    path, added = run.folder / ADDED, dict[str, AddedClient]()
    if not run.has(path):
        return added
    with reading(path), safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        for index, record in enumerate(json.loads(file.metadata()["clients"])):
            data = one_client(trained, record["client"], *(tensors[f"{index}/{name}"].numpy() for name in _ARRAYS))
            added[record["client"]] = AddedClient(section(tensors, f"{index}/weights/"), data, record)
    return added


def write_added(run: Run, clients: list[AddedClient]) -> None:
    tensors: Weights = {}
    for index, client in enumerate(clients):
        tensors |= {f"{index}/weights/{name}": value for name, value in client.weights.items()}
        tensors |= {f"{index}/{name}": torch.tensor(getattr(client.data, name)).contiguous() for name in _ARRAYS}
    save_weights(run.folder / ADDED, tensors, clients=json.dumps([client.record for client in clients]))


class RunModels:
    """A run's best weights, and one network that takes each model's weights in turn."""

    def __init__(
        self, run: Run, settings: Any, data: Samples, added: dict[str, AddedClient], device: torch.device
    ) -> None:
        self.run, self.settings, self.data, self.added, self.device = run, settings, data, added, device
        with torch.random.fork_rng(devices=[]):
            self._strategy = SensingTask().strategy(settings, data, device)
        stored = read_weights(run.best_file)
        self.server, self._private = section(stored, "server/"), section(stored, "clients/")
        self.has_global: bool = self._strategy.has_global
        self.trained_clients = [name for name, held in zip(data.client_names, data.unseen, strict=True) if not held]

    def network_with(self, weights: Weights) -> Network:
        self._strategy.load(weights)
        return self._strategy.model.eval()

    def network(self, client: str | None) -> Network:
        """The client's model, or the global one. It is valid until the next call."""
        strategy = self._strategy
        if client in self.added:
            return self.network_with(self.added[client].weights)
        with explaining(self.run.best_file):
            if client is None:
                return self.network_with(strategy.global_weights(self.server))
            index = self.data.client_names.index(client)
            return self.network_with(strategy.weights_of(index, self.server, select(self._private, index)))

    def confusion(self, network: Network, data: Samples, rows: np.ndarray) -> np.ndarray:
        return scoring.confusion_of(network, data, rows, self.settings["eval_seed"])

    def trained_on(self, x: np.ndarray, *, added: bool) -> np.ndarray:
        """(N) which samples repeat training samples of the federation or, with `added`, of an added client too."""
        sets = [self.data, *(client.data for client in self.added.values() if added)]
        return np.any([repeats(x, data.x, data.training_rows()) for data in sets], axis=0)

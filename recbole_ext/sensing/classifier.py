"""A sensing run, ready to label new windows or images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import ArrayLike

from recbole_ext.config.schema import SENSING_EVALUATION_KEYS
from recbole_ext.config.settings import Layer, amend
from recbole_ext.data.dataset import Part
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import section
from recbole_ext.runs.folder import Run, reading
from recbole_ext.runs.opened import open_settings, refuse_without_clients
from recbole_ext.sensing.job import build_federation, build_network, build_strategy, sensing_report
from recbole_ext.sensing.network import Network
from recbole_ext.sensing.sample_files import check_values, read_arrays
from recbole_ext.sensing.samples import Samples

_BATCH = 64


class Prediction(NamedTuple):
    label: str
    probability: float


class Classifier:
    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        self._run, self._progress = run, progress
        self._settings, self._device = open_settings(run, device, progress)
        self._data = run.data(Samples)
        self.classes, self.clients = self._data.classes, self._data.client_names
        self._networks: dict[str | None, Network] = {}

    def evaluate(self, *settings: Layer, valid: bool = False) -> dict[str, Any]:
        """`protocol` and `test`, or `valid`, with each client's scores and the confusion matrices."""
        refuse_without_clients(self._run, self._settings)
        chosen = amend(self._settings, settings, SENSING_EVALUATION_KEYS, self._progress)
        part = Part.VALID if valid else Part.TEST
        if not len(self._data.pooled_rows(part)):
            raise InputError(f"{self._run.folder} has no {part.name.lower()} cases.")
        with torch.random.fork_rng(devices=[]):
            federation = build_federation(chosen, self._data, build_network(chosen, self._data, self._device))
        with reading(self._run.best_file):
            federation.restore(safetensors.torch.load_file(self._run.best_file))
        return sensing_report(federation.reports(part), self._data, chosen, part)

    def _network(self, client: str | None) -> Network:
        """With cosine matching, under which a sample's label does not depend on the others."""
        settings = self._settings | {"matching": "cosine"}
        with torch.random.fork_rng(devices=[]):
            strategy = build_strategy(settings, self._data, build_network(settings, self._data, self._device))
        if client is not None or not strategy.has_global:
            refuse_without_clients(self._run, settings)
        if client not in self.clients and (client is not None or not strategy.has_global):
            what = f"has no client {quoted(client)}" if client is not None else "has no global model"
            raise InputError(f"This {settings['model']} run {what}. Give --client one of {some(self.clients, 10)}.")
        if client is not None and self._data.unseen[self.clients.index(client)] and not strategy.has_global:
            raise InputError(f"The client {quoted(client)} was held out, so it has no model.")
        with reading(self._run.best_file):
            stored = safetensors.torch.load_file(self._run.best_file)
            server = section(stored, "server/")
            if client is None:
                strategy.load(strategy.global_weights(server))
            else:
                own = {name: value[self.clients.index(client)] for name, value in section(stored, "clients/").items()}
                strategy.load(strategy.client_weights(server, own))
        return strategy.network.eval()

    @torch.no_grad()
    def predict(self, x: ArrayLike, client: str | None = None) -> list[Prediction]:
        """Labels for samples shaped like the data set's, in its units. With no client, the global model answers."""
        samples, shape = np.asarray(x), self._data.shape
        if samples.shape[1:] != shape and not (shape[-1] == 1 and samples.shape[1:] == shape[:-1]):
            raise InputError(f"The samples have the shape {samples.shape}, and this run takes (N, {some(shape)}).")
        check_values(samples, "The samples")
        if client not in self._networks:
            self._networks = {client: self._network(client)}
        predictions: list[Prediction] = []
        for start in range(0, len(samples), _BATCH):
            part = self._data.normalised(samples[start : start + _BATCH].reshape(-1, *shape))
            best = self._networks[client](torch.from_numpy(part).to(self._device)).softmax(1).max(1)
            predictions += map(Prediction, (self.classes[i] for i in best.indices.tolist()), best.values.tolist())
        return predictions

    def predict_file(
        self, path: str | Path, client: str | None = None, encoding: str = "utf-8"
    ) -> Iterator[tuple[str, Prediction]]:
        """Each sample's name and label, from `.npz`, `.npy`, a sensor table, an image or a folder of images."""
        path, data = Path(path), self._data
        if path.suffix.lower() in (".npz", ".npy"):
            x = (arrays := read_arrays(path))["x"]
            for fact, ours in (("channels", data.channels), ("rate", [data.rate] * bool(data.rate))):
                if ours and fact in arrays and (theirs := arrays[fact].ravel().tolist()) != ours:
                    raise InputError(f"{path} has the {fact} {some(theirs, 9)}, and this run has {some(ours, 9)}.")
            x = x[None] if x.shape == data.shape or x.ndim == 0 else x
            names = [str(row) for row in range(len(x))]
        else:
            from recbole_ext.converters.sensing.unlabelled import read_unlabelled  # Imports DuckDB.

            names, x = read_unlabelled(path, data.shape, data.channels, data.rate, encoding, self._progress)
        return zip(names, self.predict(x, client), strict=True)

    def recommend(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"{self._run.folder} labels windows or images, and recommends nothing. Use `recx predict`.")

    recommend_users = recommend

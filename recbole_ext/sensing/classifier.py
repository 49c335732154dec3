"""A sensing run, ready to label new windows or images."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike

from recbole_ext import machine
from recbole_ext.conditions import parse_condition
from recbole_ext.data.dataset import Part
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.federated.job import best_federation
from recbole_ext.federated.messages import select
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import section
from recbole_ext.runs.folder import Run, reading
from recbole_ext.runs.opened import OpenedRun
from recbole_ext.sensing import task
from recbole_ext.sensing.network import Network
from recbole_ext.sensing.sample_files import check_values, read_arrays
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.scales import mean_squares, scale_warning, training_mean_squares

_BATCH = 64


class Prediction(NamedTuple):
    """A sample's most probable class."""

    label: str
    probability: float


class Classifier(OpenedRun):
    """A sensing run that labels samples with the global model, or with one client's."""

    _trained: Samples

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        super().__init__(run, device, progress)
        self.classes, self.clients = self._trained.classes, self._trained.client_names
        self._networks: dict[str | None, Network] = {}

    def _report(self, settings: Any, part: Part) -> dict[str, Any]:
        federation = best_federation(self._run, settings, self._trained, self._device)
        return federation.strategy.describe(federation.reports(part), part)

    def _network(self, client: str | None) -> Network:
        """The network with cosine matching, so that a sample's label does not depend on the rest of its batch."""
        settings = self._settings | {"matching": "cosine"}
        with torch.random.fork_rng(devices=[]):
            strategy = task.strategy(settings, self._trained, self._device)
        if client is not None or not strategy.has_global:
            self._require_clients()
        if client not in self.clients and (client is not None or not strategy.has_global):
            what = f"has no client {quoted(client)}" if client is not None else "has no global model"
            raise InputError(f"This {settings['model']} run {what}. Give --client one of {some(self.clients, 10)}.")
        if client is not None and self._trained.unseen[self.clients.index(client)] and not strategy.has_global:
            raise InputError(f"The client {quoted(client)} was held out, so it has no model.")
        with reading(self._run.best_file):
            stored = safetensors.torch.load_file(self._run.best_file)
            server = section(stored, "server/")
            if client is None:
                strategy.load(strategy.global_weights(server))
            else:
                own = select(section(stored, "clients/"), self.clients.index(client))
                strategy.load(strategy.client_weights(server, own))
        return strategy.model.eval()

    @cached_property
    def _training_scales(self) -> np.ndarray:
        return training_mean_squares(self._trained)

    def _check_scale(self, samples: np.ndarray) -> None:
        scales = mean_squares(samples, np.arange(len(samples)))
        if warning := scale_warning(scales, self._training_scales, self._trained.channels):
            if self._progress is SILENT:  # Nobody would see it, and the labels would look as sure as ever.
                warnings.warn(warning, stacklevel=4)
            self._progress.warn(warning)

    def warm_up(self) -> None:
        """Loads a model and runs it once, so that a server's first request is as quick as the others."""
        sample = self._trained.x[:: max(1, len(self._trained.x) // _BATCH)]  # A mix, which has the usual scale.
        try:
            self.predict(sample)
        except InputError:  # There is no global model.
            self.predict(sample, self.clients[int(np.argmin(self._trained.unseen))])

    @torch.no_grad()
    def predict(self, x: ArrayLike, client: str | None = None) -> list[Prediction]:
        """Labels for samples shaped like the data set's, in its units. With no client, the global model answers."""
        samples, shape = np.asarray(x), self._trained.shape
        if samples.shape[1:] != shape and not (shape[-1] == 1 and samples.shape[1:] == shape[:-1]):
            raise InputError(f"The samples have the shape {samples.shape}, and this run takes (N, {some(shape)}).")
        check_values(samples, "The samples")
        with machine.SERVING:
            if client not in self._networks:
                self._networks = {client: self._network(client)}
            network = self._networks[client]
        if len(samples):
            self._check_scale(samples.reshape(-1, *shape))
        predictions: list[Prediction] = []
        for start in range(0, len(samples), _BATCH):
            part = self._trained.normalised(samples[start : start + _BATCH].reshape(-1, *shape))
            with machine.SERVING:
                best = network(torch.from_numpy(part).to(self._device)).softmax(1).max(1)
            predictions += map(Prediction, (self.classes[i] for i in best.indices.tolist()), best.values.tolist())
        return predictions

    def predict_file(
        self,
        path: str | Path,
        client: str | None = None,
        encoding: str = "utf-8",
        *,
        time: str | None = None,
        subject: str | None = None,
        columns: Sequence[str] = (),
        time_format: str | None = None,
        rate: float | None = None,
        where: Sequence[str] | None = None,
        skip_bad_rows: bool = False,
    ) -> Iterator[tuple[str, Prediction]]:
        """Each sample's name and label, from `.npz`, `.npy`, a sensor table, an image or a folder of images.

        A table is read as the training data was. The keywords are the flags of `recx predict` that change this.
        """
        path, data = Path(path), self._trained
        is_array = path.suffix.lower() in (".npz", ".npy")
        given = (time, subject, columns or None, time_format, rate, where, skip_bad_rows or None)
        if (is_array or len(data.shape) == 3) and any(value is not None for value in given):
            raise InputError(f"{path} is not read as a sensor table, so the options for such tables do not apply.")
        if rate is not None and not 1e-5 <= rate <= 1e6:
            raise InputError(f"--rate should be a number of rows a second, not {rate}.")
        if is_array:
            x = (arrays := read_arrays(path))["x"]
            for fact, ours in (("channels", data.channels), ("rate", [data.rate] if data.rate else [])):
                if ours and fact in arrays and (theirs := arrays[fact].ravel().tolist()) != ours:
                    raise InputError(f"{path} has the {fact} {some(theirs, 9)}, and this run has {some(ours, 9)}.")
            x = x[None] if x.shape == data.shape or x.ndim == 0 else x
            names = [str(row) for row in range(len(x))]
        else:
            from recbole_ext.converters.sensing.new_recording import Overrides  # Imports DuckDB.
            from recbole_ext.converters.sensing.unlabelled import read_unlabelled

            texts = [where] if isinstance(where, str) else where
            overrides = Overrides(
                encoding=None if encoding == "utf-8" else encoding,
                time=time,
                subject=subject,
                header=tuple(columns),
                time_format=time_format,
                rate=rate,
                where=None if texts is None else tuple(parse_condition(text) for text in texts if text),
                skip_bad_rows=skip_bad_rows,
            )
            progress = self._progress
            names, x = read_unlabelled(path, data.shape, data.channels, data.rate, overrides, progress, data.reading)
        return zip(names, self.predict(x, client), strict=True)

    def recommend(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"{self._run.folder} labels windows or images, and recommends nothing. Use `recx predict`.")

    recommend_users = recommend

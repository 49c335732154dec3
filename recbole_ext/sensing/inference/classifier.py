"""A sensing run, ready to label new windows or images."""

import copy
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from recbole_ext import machine
from recbole_ext.convert.request import TableFlags
from recbole_ext.data.dataset import Split
from recbole_ext.errors import InputError, Mismatch, Unsupported, quoted, some
from recbole_ext.federated.job import best_federation
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.opened import OpenedRun
from recbole_ext.sensing.data.samples import Samples, check_values
from recbole_ext.sensing.inference.export import export_classifier
from recbole_ext.sensing.inference.new_samples import (
    in_known_classes,
    labelled_samples,
    mean_squares,
    new_data_set,
    scale_warning,
    training_mean_squares,
    unlabelled_samples,
)
from recbole_ext.sensing.inference.new_scores import score_new_data
from recbole_ext.sensing.inference.personalization import Request, add_client, check_request, held_out_scores
from recbole_ext.sensing.inference.run_models import RunModels, read_added
from recbole_ext.sensing.models.network import Network

_BATCH = 64
_AS_PREDICTED = {"matching": "cosine"}  # With it, a sample's label does not depend on the rest of its batch.


class Prediction(NamedTuple):
    """A sample's most probable class."""

    label: str
    probability: float


class Classifier(OpenedRun):
    """A sensing run that labels samples with the global model, or with one client's."""

    _trained: Samples

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        super().__init__(run, device, progress)
        self._added = read_added(run, self._trained)
        self.classes, self.clients = self._trained.classes, [*self._trained.client_names, *self._added]
        self._networks: dict[str | None, Network] = {}

    def _models(self, settings: Any) -> RunModels:
        return RunModels(self._run, settings, self._trained, self._added, self._device)

    def _report(self, settings: Any, part: Split) -> dict[str, Any]:
        federation = best_federation(self._run, settings, self._trained, self._device)
        report = federation.strategy.describe(reports := federation.reports(part), part)
        report |= federation.strategy.further_scores(reports, federation.reports) if part == Split.TEST else {}
        del federation  # It holds every client's state.
        if self._added and part == Split.TEST:
            models = self._models(settings | _AS_PREDICTED)
            scores = {name: one.record | held_out_scores(one, models) for name, one in self._added.items()}
            report["added_clients"] = scores
        return report

    def _report_on(self, settings: Any) -> dict[str, Any]:
        arrays = new_data_set(settings, self._trained, self._progress)
        self._check_scale(arrays["x"])
        return score_new_data(arrays, self._models(settings), self._progress)

    @cached_property
    def _served_models(self) -> RunModels:
        return self._models(self._settings | _AS_PREDICTED)

    def _network(self, client: str | None) -> Network:
        models, model = self._served_models, self._settings["model"]
        if client in self._added or (client is None and models.has_global):
            return models.network(client)
        if not self._added:
            self.task.require_cases(self._run, self._settings)
        if client not in self.clients:
            what = f"has no client {quoted(client)}" if client is not None else "has no global model"
            choices = some([*self._added, *self._trained.client_names], 10)
            raise Unsupported(f"This {model} run {what}. Give --client one of {choices}.")
        if client not in models.trained_clients and not models.has_global:
            raise Unsupported(f"The client {quoted(client)} was held out, so it has no model.")
        return models.network(client)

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
            raise Mismatch(f"The samples have the shape {samples.shape}, and this run takes (N, {some(shape)}).")
        check_values(samples, "The samples")
        with machine.turn(self._settings):
            if client not in self._networks:
                self._networks = {client: copy.deepcopy(self._network(client))}  # Another thread may be using the last.
            network = self._networks[client]
        if len(samples):
            self._check_scale(samples.reshape(-1, *shape))
        predictions: list[Prediction] = []
        for start in range(0, len(samples), _BATCH):
            part = self._trained.normalised(samples[start : start + _BATCH].reshape(-1, *shape))
            with machine.turn(self._settings):
                best = network(torch.from_numpy(part).to(self._device)).softmax(1).max(1)
            predictions += map(Prediction, (self.classes[i] for i in best.indices.tolist()), best.values.tolist())
        return predictions

    def export(self, output: str | Path, onnx: bool = True, client: str | None = None) -> dict[str, Any]:
        """Writes the global model, or a client's, as model.onnx. Returns what export.json beside it holds."""
        with machine.turn(self._settings):
            network = copy.deepcopy(self._network(client)).cpu()
            record = {"model": self._settings["model"], "dataset": self._settings["dataset"], "client": client}
            return export_classifier(network, self._trained, record, Path(output), onnx)

    def predict_file(
        self, path: str | Path, client: str | None = None, encoding: str | None = None, **table: Any
    ) -> Iterator[tuple[str, Prediction]]:
        """Each sample's name and label, from `.npz`, `.npy`, a sensor table, an image or a folder of images.

        A table is read as the training data was. `table` takes the fields of `TableFlags`, which change this.
        """
        names, x = unlabelled_samples(Path(path), self._trained, TableFlags(encoding, **table), self._progress)
        return zip(names, self.predict(x, client), strict=True)

    def personalize(
        self,
        path: str | Path,
        client: str,
        output: str | Path,
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        unknown: str = "error",
        **table: Any,
    ) -> dict[str, Any]:
        """Write a copy of this run with one more client, who is trained on a labelled recording. Returns its scores.

        `table` takes the fields of `TableFlags`.
        """
        request = Request(Path(path), client, Path(output), epochs, learning_rate)
        check_request(request, self._run, self.clients)
        arrays = labelled_samples(request.source, self._trained, TableFlags(**table), self._progress)
        arrays = in_known_classes(arrays, self._trained, path, unknown, self._progress)
        self._check_scale(arrays["x"])
        with machine.turn(self._settings):
            return add_client(request, arrays, self._models(self._settings | _AS_PREDICTED), self._progress)

"""Adds a client to a copy of a finished run: it trains as in one more round, and uploads nothing."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from recbole_ext.config import yaml_io
from recbole_ext.data.dataset import Split
from recbole_ext.errors import Ambiguous, BadArgument, BadOutput, NoData, NotFinite, quoted, some
from recbole_ext.federated.job import build_strategy
from recbole_ext.federated.settings import protections
from recbole_ext.files import move_folder, replacing, staging_folder, write_atomically, write_json
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import Weights, snapshot
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import Run, reading
from recbole_ext.sensing.cases import macro_f1
from recbole_ext.sensing.data import loading
from recbole_ext.sensing.data.samples import Arrays, Samples
from recbole_ext.sensing.inference.run_models import AddedClient, RunModels, one_client, repeats, write_added
from recbole_ext.sensing.models.network import Network
from recbole_ext.sensing.strategies import scoring
from recbole_ext.sensing.strategies.base import ClassifierStrategy
from recbole_ext.sensing.task import PRETRAINED

_SPLIT: Any = {"test_share": 0.3, "valid_share": 0.0}
_FEW_CASES = 30  # With fewer, one sample moves a score by several points.


@dataclass(frozen=True)
class Request:
    """The arguments of `recx personalize`. None stands for the default."""

    source: Path
    client: str
    output: Path
    epochs: int | None
    learning_rate: float | None


def check_request(request: Request, run: Run, clients: list[str]) -> None:
    """Refuses what can be refused before the recording is read."""
    name, output, epochs, rate = request.client, request.output, request.epochs, request.learning_rate
    Finished(run.folder)  # It refuses a run that is not finished.
    if not isinstance(name, str) or not name or name != name.strip() or not name.isprintable():
        raise BadArgument(f"--client is {quoted(name)}: should be printable text with no spaces at its ends.")
    if name in clients:
        raise BadArgument(f"{run.folder} already has a client {quoted(name)}. Give --client another name.")
    if epochs is not None and (not isinstance(epochs, int) or epochs < 1):
        raise BadArgument(f"--epochs is {epochs}: should be a whole number of at least 1.")
    if rate is not None and not 0 < rate < math.inf:
        raise BadArgument(f"--learning-rate is {rate}: should be a positive number.")
    if output.resolve().is_relative_to(run.folder.resolve()):
        raise BadOutput(f"{run.folder} is never changed. Give --output a new folder outside it.", path=run.folder)
    if output.exists() and (not output.is_dir() or any(output.iterdir()) or output.samefile(".")):
        raise BadOutput(f"{output} is already in use. Give --output a new folder.", path=output)


def _split(request: Request, arrays: Arrays, trained: Samples, progress: Progress) -> Samples:
    """Within each sensor and class, the last samples are held out. None of them overlaps a training sample."""
    x, y = arrays["x"], arrays["y"]
    if "subject" in arrays and len(wearers := loading.named(arrays, "subject")[1]) > 1:
        raise Ambiguous(
            f"{request.source} has {len(wearers):,} wearers ({some(map(quoted, wearers))}), and a client is one. "
            "Give one wearer's samples. In a table, --where selects them."
        )
    keys = [key for key in loading.KEYS if key in arrays]
    sensors = loading.natural_clients(arrays, keys)[0] if keys else np.zeros_like(y)
    parts = loading.ordered_parts(sensors, y, _SPLIT)
    if x.ndim == 3 and "recording" in arrays and "start" in arrays:
        parts = loading.without_overlaps(parts, arrays["recording"], arrays["start"], x.shape[1])
    else:
        held = np.flatnonzero(parts == Split.TEST)
        parts[held[repeats(x[held], x, np.flatnonzero(parts == Split.TRAIN))]] = Split.CONTEXT
    if unused := (parts == Split.CONTEXT).sum():
        progress.note(f"{unused:,} samples are not used, so that no held-out sample overlaps a training sample.")
    return one_client(trained, request.client, x, y, parts)


def _class_sizes(data: Samples, part: Split) -> np.ndarray:
    return np.bincount(data.y[data.parts == part], minlength=len(data.classes))


def _require_enough(data: Samples, source: Path) -> None:
    """A model that is trained on one class gives that label to everything, and would score 100."""
    if ((_class_sizes(data, Split.TRAIN) >= 2) & (_class_sizes(data, Split.TEST) >= 1)).sum() < 2:
        sizes = zip(data.classes, np.bincount(data.y, minlength=len(data.classes)).tolist(), strict=True)
        seconds = f" A sample is a window of {data.shape[0] / data.rate:.3g} s." if data.rate else ""
        raise NoData(
            f"{source} is too short, or has too few classes. At least two classes need three samples each that do not "
            f"overlap, and it has {some((f'{size:,} of {quoted(name)}' for name, size in sizes if size), 20)}.{seconds}"
        )


def _trained(request: Request, data: Samples, models: RunModels) -> tuple[Weights, dict[str, Any]]:
    """What the server does not hold starts from the run's initial weights, as it did for every other client."""
    run, device, rows = models.run, models.device, data.training_rows()
    strategy = cast(ClassifierStrategy, build_strategy(models.settings, models.data, device))
    if models.settings.get("pretrain_epochs"):
        with reading(path := run.folder / PRETRAINED):
            path.stat()  # `prepare` would write it again.
        strategy.prepare(run, SILENT)
    server, round_ = {name: value.to(device) for name, value in models.server.items()}, run.result()["best_step"] + 1
    x, y = scoring.inputs(strategy.model, data, rows), torch.from_numpy(data.y[rows]).to(device)
    weights, how = strategy.fit_new_client(server, round_, x, y, request.epochs, request.learning_rate)
    if not all(value.isfinite().all() for value in weights.values()):
        raise NotFinite("Training gave NaN or infinite weights. Try a lower --learning-rate.")
    return weights, how


def _better(client: AddedClient, models: RunModels) -> tuple[AddedClient, dict[str, Any]]:
    """The client with the global model, if that is better on the held-out samples than their own. And the scores."""
    scores = held_out_scores(client, models)
    before, trained = scores["before"], scores["after"]
    found = {"trained": trained, "helped": None if before is None else trained > before}
    if models.has_global and trained < before:
        return replace(client, weights=snapshot(models.network(None))), scores | found | {
            "after": before,
            "kept": "global",
        }
    return client, scores | found | {"kept": "personal"}


def held_out_scores(client: AddedClient, models: RunModels) -> dict[str, Any]:
    """`before`, `after`, and the `baseline` that gave the first. A coordinator may hold no model for that."""
    rows = client.data.rows(Split.TEST, 0)

    def score(network: Network) -> float:
        return float(macro_f1(models.confusion(network, client.data, rows)))

    others: list[Any] = [None] if models.has_global else models.trained_clients
    before = {"before": float(np.mean([score(models.network(name)) for name in others]))} if others else {}
    scores = scoring.rounded(before | {"after": score(models.network_with(client.weights))}, models.settings)
    baseline = "the global model" if models.has_global else "the mean over the models of the run's clients"
    return {"baseline": baseline if others else None, "before": None} | scores


def _warnings(record: dict[str, Any], data: Samples, models: RunModels) -> Iterator[str]:
    cases, before, after = record["counts"]["test_cases"], record["before"], record["trained"]
    if missing := record["missing_classes"]:
        yield (
            f"The recording lacks the classes {some(map(quoted, missing), 20)}. The new model may never give these "
            "labels, and its score does not show that. Record every class."
        )
    if unscored := np.flatnonzero(
        (_class_sizes(data, Split.TRAIN) > 0) & (_class_sizes(data, Split.TEST) == 0)
    ).tolist():
        yield f"The classes {some(quoted(data.classes[i]) for i in unscored)} have too few samples to hold any out."
    if cases < _FEW_CASES:
        yield f"Only {cases} samples are held out, so the scores are rough. A longer recording gives better ones."
    if repeated := models.trained_on(data.x, added=False).sum():
        yield f"{repeated:,} of the samples repeat or overlap samples that the run trained on, so scores are too high."
    if record["helped"] is False:
        kept = " The client keeps the global model." if record["kept"] == "global" else ""
        yield f"Personalizing did not help: the held-out score is {after:.2f}, and was {before:.2f} before.{kept}"
    if used := protections(models.settings):
        yield (
            f"No privacy guarantee covers the new client: its model is trained without {' or '.join(used)}, and the "
            "new folder holds its samples. Nothing is uploaded, so the server's weights are as private as before."
        )


def _write_run(source: Run, target: Run, clients: list[AddedClient]) -> None:
    """The new run cannot be resumed, so all its files count as inputs."""
    paths = [*source.input_files(), source.last_file, *source.derived_files()]
    for path in filter(Path.exists, paths):
        if path != source.settings_file:
            with reading(path):
                path.stat()
        with replacing(target.folder / path.name) as partial:
            shutil.copyfile(path, partial)
    write_atomically(target.settings_file, yaml_io.dump(source.stored_settings()))
    write_added(target, clients)
    records = {client.record["client"]: client.record for client in clients}
    write_json(target.result_file, source.result() | {"added_clients": records})
    target.list_digests(target.folder / path.name for path in paths)


def add_client(request: Request, arrays: Arrays, models: RunModels, progress: Progress) -> dict[str, Any]:
    """Returns the client's record. The new folder appears whole or not at all."""
    data, output = _split(request, arrays, models.data, progress), request.output.resolve()
    _require_enough(data, request.source)
    with staging_folder(output) as staging:
        with progress.task("Personalizing", None):
            weights, how = _trained(request, data, models)
        client, scores = _better(AddedClient(weights, data, {}), models)
        counts, sizes = data.counts(), _class_sizes(data, Split.TRAIN)
        record = {
            "client": request.client,
            "source": request.source.resolve().name,
            "protocol": {
                "split": "in order, within each class",
                "mode": "macro-F1",
                "test_share": _SPLIT["test_share"],
            },
            "counts": {key: counts[key] for key in ("samples", "train_targets", "test_cases", "unused")},
            "missing_classes": [name for name, size in zip(data.classes, sizes, strict=True) if not size],
            **how,
            **scores,
        }
        record["warnings"] = warnings = list(_warnings(record, data, models))
        _write_run(models.run, Run(staging), [*models.added.values(), replace(client, record=record)])
        move_folder(staging, output)
    for warning in warnings:
        progress.warn(warning)
    return record

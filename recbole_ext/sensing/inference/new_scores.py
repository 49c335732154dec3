"""Scores a run's models on all the samples of another data set, for `recx evaluate --on`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Split
from recbole_ext.errors import NoData, Unsupported
from recbole_ext.progress import Progress
from recbole_ext.sensing.cases import macro_f1
from recbole_ext.sensing.data import loading
from recbole_ext.sensing.data.samples import BY_SAMPLE, Arrays, Samples
from recbole_ext.sensing.inference.new_samples import in_known_classes
from recbole_ext.sensing.inference.run_models import RunModels
from recbole_ext.sensing.strategies.scoring import rounded, scored_matching

Matrices = dict[str, dict[str, np.ndarray]]  # By score and client: a confusion matrix for each model that was scored.


def _run_keys(trained: Samples) -> list[str]:
    """What the run's clients differ by. Those of a Dirichlet partition are only numbered, and match no one."""
    return [key for key in loading.KEYS if key in trained.partition.split(" x ")]


def _as_samples(arrays: Arrays, trained: Samples, name: str) -> Samples:
    """The new samples as test cases, with the run's classes and statistics."""
    always, count = ["subject", *_run_keys(trained)], len(arrays["y"])
    keys = [key for key in loading.KEYS if key in arrays and (key in always or len(np.unique(arrays[key])) > 1)]
    clients, names = loading.natural_clients(arrays, keys) if keys else (np.zeros(count, np.int64), [name])
    cases: dict[str, Any] = {"x": arrays["x"], "y": arrays["y"], "parts": np.full(count, Split.TEST)}
    unseen, partition = np.zeros(len(names), bool), " x ".join(keys) or "one"
    return replace(trained, **cases, clients=clients, client_names=names, unseen=unseen, partition=partition)


def _own_models(arrays: Arrays, data: Samples, models: RunModels) -> dict[str, str]:
    """Maps new clients to the run's clients of the same name. An added client may have just the subject's name."""
    first_rows = np.unique(data.clients, return_index=True)[1]

    def names_by(keys: list[str]) -> list[str | None]:
        if not keys or not arrays.keys() >= set(keys):
            return [None] * len(first_rows)
        index, names = loading.natural_clients(arrays, keys)
        return [names[place] for place in index[first_rows]]

    own = {}
    alternatives = names_by(_run_keys(models.data)), names_by(["subject"])
    for name, as_in_run, subject in zip(data.client_names, *alternatives, strict=True):
        matches = [other for other in (name, as_in_run, subject) if other in models.added]
        matches += [as_in_run] if as_in_run in models.trained_clients else []
        if matches:
            own[name] = str(matches[0])
    return own


def _matrices(data: Samples, models: RunModels, own: dict[str, str]) -> Matrices:
    found: Matrices = defaultdict(dict)
    rows = {name: data.rows(Split.TEST, client) for client, name in enumerate(data.client_names)}
    for name, client in own.items():
        found["personalization"][name] = models.confusion(models.network(client), data, rows[name])[None]
    score, scored = ("global", [None]) if models.has_global else ("generalization", models.trained_clients)
    each = defaultdict(list)
    for model in scored:
        network = models.network(model)
        for name in rows:
            each[name].append(models.confusion(network, data, rows[name]))
    if each:
        found[score] = {name: np.stack(matrices) for name, matrices in each.items()}
    return found


def _scores(matrices: Matrices) -> dict[str, float]:
    """As in training: each client's own model counts the same, and any other is scored on the pooled samples."""
    stacks = {score: np.stack(list(by_client.values())) for score, by_client in matrices.items()}
    return {name: macro_f1(own if name == "personalization" else own.sum(0)).mean() for name, own in stacks.items()}


def score_new_data(arrays: Arrays, models: RunModels, progress: Progress) -> dict[str, Any]:
    """`protocol`, `counts` and the test scores. The models' settings name the data set."""
    settings, name, total = models.settings, models.settings["dataset"], len(arrays["y"])
    arrays = in_known_classes(arrays, models.data, name, "skip", progress)
    known, seen = len(arrays["y"]), models.trained_on(_as_samples(arrays, models.data, name).x, added=True)
    if seen.all():
        raise NoData(f"Every sample of {name} repeats or overlaps one that the run trained on.", "Leave out --on.")
    if repeated := int(seen.sum()):
        progress.warn(
            f"{repeated:,} of {known:,} samples are left out, because they repeat or overlap training samples."
        )
        arrays = {key: values[~seen] if key in ("x", *BY_SAMPLE) else values for key, values in arrays.items()}
    data = _as_samples(arrays, models.data, name)
    own = _own_models(arrays, data, models)
    if not (matrices := _matrices(data, models, own)):
        raise Unsupported(
            f"{settings['model']} has no global model, and the clients of {models.run.folder} are at its sites. "
            "Use the run folder at each site."
        )
    protocol = {"split": "all samples", "mode": "macro-F1", "on": name, "samples": len(data.y)}
    protocol |= {"clients": data.partition, "own_models": f"{len(own):,} of {len(data.client_names):,} clients"}
    left_out = {"trained_on": repeated, "unknown_labels": total - known}
    protocol |= {key: value for key, value in (left_out | {"matching": scored_matching(settings)}).items() if value}
    by_client = {
        client: rounded({s: macro_f1(each[client]).mean() for s, each in matrices.items() if client in each}, settings)
        for client in data.client_names
    }
    report = {
        "protocol": protocol,
        "counts": {"clients": len(data.client_names), "test_cases": len(data.y), **left_out},
        "test": rounded(_scores(matrices), settings),
        "classes": data.classes,
        "own_models": own,
        "test_by_client": by_client,
        "test_confusion": {score: np.sum([*each.values()], (0, 1)).tolist() for score, each in matrices.items()},
    }
    if settings.get("matching") == "sinkhorn":
        for matching in ("cosine", "sinkhorn"):
            models.network(None).match_by(matching)
            again = matrices if matching == protocol["matching"] else _matrices(data, models, own)
            report[f"test_{matching}"] = rounded(_scores(again), settings)
    return report

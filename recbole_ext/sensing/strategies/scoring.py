"""What clients report of held-out samples, and the scores made from that."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import Split
from recbole_ext.errors import NotFinite
from recbole_ext.federated.messages import Report, Tensors, join
from recbole_ext.ops.layout import to_device
from recbole_ext.sensing.cases import accuracy, confusion, macro_f1, worst_tenth
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.network import Network
from recbole_ext.sensing.settings import HOLDOUTS, SensingSettings

_SINKHORN_BATCH = 32  # As in the authors' code. Matching depends on it.
_KINDS = ("personalization", "generalization", "unseen_generalization", "global", "unseen_global")


def best_classes(logits: Tensor) -> np.ndarray:
    """(..., classes) to (...)."""
    best = logits.max(-1)
    if best.values.isnan().any():
        raise NotFinite("The model's predictions hold NaN, so they cannot be scored. Try a lower learning_rate.")
    return best.indices.cpu().numpy()


@torch.no_grad()
def predict(network: Network, data: Samples, rows: np.ndarray, seed: int) -> np.ndarray:
    """Predict in shuffled batches: neighbouring rows share labels, which Sinkhorn matching could leak."""
    network.eval()
    size = _SINKHORN_BATCH if any(alp.matching == "sinkhorn" for alp in network.alps) else network.samples_at_once
    order, predictions = np.random.default_rng(seed).permutation(len(rows)), np.empty(len(rows), np.int64)
    if len(rows):
        batches = np.array_split(rows[order], -(-len(rows) // size))
        predictions[order] = best_classes(torch.cat([network(inputs(network, data, batch)) for batch in batches]))
    return predictions


def confusion_of(network: Network, data: Samples, rows: np.ndarray, seed: int) -> np.ndarray:
    return confusion(data.y[rows], predict(network, data, rows, seed), len(data.classes))


def inputs(network: Network, data: Samples, rows: np.ndarray) -> Tensor:
    return to_device(data.normalised(data.x[rows]), network.device)


def scored_rows(data: Samples, client: int, part: Split) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """By score: the rows for the client's own model, and the client's share of the rows for the global model."""
    unseen, own, nothing = data.unseen[client], data.rows(part, client), np.empty(0, np.int64)
    pooled = {"generalization": data.pooled_rows(part), "unseen_generalization": data.pooled_rows(part, unseen=True)}
    of_client = {name: nothing if unseen else rows for name, rows in ({"personalization": own} | pooled).items()}
    return of_client, {"global": nothing if unseen else own, "unseen_global": own if unseen else nothing}


def _joined(reports: list[Report]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The clients in ascending order, and for each score their confusion matrices."""
    values = join([report.values for report in reports])
    clients, order = values["client"].sort()
    return clients.numpy(), {name: values[name][order].numpy() for name in _KINDS if name in values}


def tally(reports: list[Report]) -> Tensors:
    """For each score: the summed confusion matrix, and sums and a histogram of the clients' scores."""
    found = {}
    for name, matrices in _joined(reports)[1].items():
        each = macro_f1(scored := matrices[matrices.any((1, 2))])
        found[f"{name}/confusion"] = matrices.sum(0)
        found[f"{name}/sums"] = np.array([len(each), each.sum(), np.square(each).sum(), accuracy(scored).sum()])
        found[f"{name}/histogram"] = np.bincount(each.round().astype(np.int64), minlength=101)
    return {name: torch.from_numpy(value) for name, value in found.items()}


def _measures(sums: Tensors) -> dict[str, dict[str, Any]]:
    """By measure and score. The server's model is scored on the pooled cases, and each client's counts the same."""
    found: dict[str, dict[str, Any]] = {key: {} for key in ("f1", "deviation", "worst_tenth", "accuracy", "confusion")}
    for name in (name for name in _KINDS if f"{name}/sums" in sums and sums[f"{name}/sums"][0]):
        matrix, totals, histogram = (sums[f"{name}/{key}"].cpu().numpy() for key in ("confusion", "sums", "histogram"))
        (mean, square, right), pooled = totals[1:] / totals[0], name.endswith("global")
        found["f1"][name], found["accuracy"][name] = (macro_f1(matrix), accuracy(matrix)) if pooled else (mean, right)
        found["deviation"][name] = np.sqrt(max(0, square - mean**2))
        found["worst_tenth"][name] = worst_tenth(np.arange(101).repeat(histogram))
        found["confusion"][name] = matrix.tolist()
    return found


def rounded(values: dict[str, Any], settings: SensingSettings) -> dict[str, float]:
    return {name: round(float(v), settings["metric_decimal_place"]) for name, v in values.items() if np.isfinite(v)}


def scores(sums: Tensors, settings: SensingSettings) -> dict[str, float]:
    found = _measures(sums)["f1"]
    main = [found[name] for name in settings["mean_of"] if name in found]
    return rounded(found | ({"mean": np.mean(main)} if main else {}), settings)


def describe_tally(sums: Tensors, data: Samples, settings: SensingSettings, part: Split) -> dict[str, Any]:
    protocol = {"split": "in order, within each client and class", "mode": "macro-F1", "clients": data.partition}
    options = {key: settings.get(key) for key in ("test_share", "valid_share", "matching", *HOLDOUTS)}
    options["matching"] = scored_matching(settings)
    key, measures = part.name.lower(), _measures(sums)
    return {
        "protocol": protocol | {name: value for name, value in options.items() if value},
        key: scores(sums, settings),
        "classes": data.classes,
        **{f"{key}_{name}": rounded(measures[name], settings) for name in ("deviation", "worst_tenth", "accuracy")},
        f"{key}_confusion": measures["confusion"],
    }


def scored_matching(settings: SensingSettings) -> Any:
    """How alignment layers match in the main scores. None if the model has no such layers."""
    return settings.get("score_matching") if settings.get("matching") == "sinkhorn" else settings.get("matching")


def describe(reports: list[Report], data: Samples, settings: SensingSettings, part: Split) -> dict[str, Any]:
    """With each client's scores. They also give the worst tenth exactly, where a histogram rounds to whole points."""
    (clients, matrices), key = _joined(reports), part.name.lower()
    each = {name: macro_f1(own) for name, own in matrices.items() if own.any()}
    by_client = {
        data.client_names[client]: rounded({name: values[row] for name, values in each.items()}, settings)
        for row, client in enumerate(clients)
    }
    worst = rounded({name: worst_tenth(values[np.isfinite(values)]) for name, values in each.items()}, settings)
    own = {f"{key}_worst_tenth": worst, f"{key}_by_client": by_client}
    return describe_tally(tally(reports), data, settings, part) | own


def confusion_rows(reports: list[Report], names: list[str], classes: list[str]) -> list[tuple[object, ...]]:
    """Every client's matrices as a table of their cells that are not zero."""
    clients, matrices = _joined(reports)
    cells = [
        (names[clients[row]], score, classes[truth], classes[predicted], int(counts[row, truth, predicted]))
        for score, counts in matrices.items()
        for row, truth, predicted in np.argwhere(counts)
    ]
    return [("client", "score", "truth", "prediction", "count"), *cells]

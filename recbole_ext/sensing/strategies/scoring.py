"""What clients report of held-out samples, and the scores made from that."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import Split
from recbole_ext.errors import NotFinite
from recbole_ext.federated.strategy import Report, join
from recbole_ext.ops.layout import to_device
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.network import Network
from recbole_ext.sensing.settings import HOLDOUTS, SensingSettings
from recbole_ext.sensing.task import confusion, macro_f1

SCORES = ("personalization", "generalization", "global")
COSINE = "cosine "  # In a report, this prefix marks the scores of the same models with cosine matching.
_SINKHORN_BATCH = 32  # As in the authors' code. Matching depends on it.
_TOKENS_AT_ONCE = 4096


@torch.no_grad()
def predict(network: Network, data: Samples, rows: np.ndarray, seed: int) -> np.ndarray:
    """Predict in shuffled batches: neighbouring rows share labels, which Sinkhorn matching could leak."""
    network.eval()
    balanced = any(alp.matching == "sinkhorn" for alp in network.alps)
    size = _SINKHORN_BATCH if balanced else max(1, _TOKENS_AT_ONCE // network.patches.count)
    order, predictions = np.random.default_rng(seed).permutation(len(rows)), np.empty(len(rows), np.int64)
    if len(rows):
        batches = np.array_split(rows[order], -(-len(rows) // size))
        best = torch.cat([network(inputs(network, data, batch)) for batch in batches]).max(1)
        if best.values.isnan().any():
            raise NotFinite("The model's predictions hold NaN, so they cannot be scored. Try a lower learning_rate.")
        predictions[order] = best.indices.cpu().numpy()
    return predictions


def confusion_of(network: Network, data: Samples, rows: np.ndarray, seed: int) -> np.ndarray:
    return confusion(data.y[rows], predict(network, data, rows, seed), len(data.classes))


def inputs(network: Network, data: Samples, rows: np.ndarray) -> Tensor:
    return to_device(data.normalised(data.x[rows]), network.patches.positions.device)


def _joined(reports: list[Report], cosine: bool = False) -> dict[str, np.ndarray]:
    """For each score, the confusion matrices of all clients, sorted by client."""
    values = join([report.values for report in reports])
    names = [name for name in values if name.startswith(COSINE) == cosine or name == "client"]
    order = values["client"].argsort()
    return {name.removeprefix(COSINE): values[name][order].numpy() for name in names}


def _by_client(matrices: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: macro_f1(value) for name, value in matrices.items() if name != "client"}


def rounded(values: dict[str, Any], settings: SensingSettings) -> dict[str, float]:
    return {name: round(float(v), settings["metric_decimal_place"]) for name, v in values.items() if np.isfinite(v)}


def scores(reports: list[Report], settings: SensingSettings, cosine: bool = False) -> dict[str, float]:
    """The server's model is scored on the pooled cases, and the clients' models each count the same."""
    matrices, found = _joined(reports, cosine), {}
    for name, each in _by_client(matrices).items():
        if np.isfinite(each).any():
            found[name] = macro_f1(matrices[name].sum(0)) if name.endswith("global") else np.nanmean(each)
    main = [found[name] for name in SCORES if name in found]
    return rounded(found | ({"mean": np.mean(main)} if main else {}), settings)


def describe(
    reports: list[Report], data: Samples, settings: SensingSettings, part: Split, names: list[str]
) -> dict[str, Any]:
    """The protocol, the scores, each client's scores with their standard deviation, and the confusion matrices."""
    protocol = {"split": "in order, within each client and class", "mode": "macro-F1", "clients": data.partition}
    keys = "test_share", "valid_share", "matching", *HOLDOUTS
    options = {key: value for key in keys if (value := settings.get(key))}
    matrices = _joined(reports)
    each = {name: values for name, values in _by_client(matrices).items() if np.isfinite(values).any()}
    by_client = {
        names[client]: rounded({name: values[row] for name, values in each.items()}, settings)
        for row, client in enumerate(matrices["client"])
    }
    key, cosine = part.name.lower(), scores(reports, settings, cosine=True)
    return {
        "protocol": protocol | options,
        key: scores(reports, settings),
        "classes": data.classes,
        **({f"{key}_cosine": cosine} if cosine else {}),
        f"{key}_by_client": by_client,
        f"{key}_deviation": rounded({name: np.nanstd(values) for name, values in each.items()}, settings),
        f"{key}_confusion": {name: matrices[name].sum(0).tolist() for name in each},
    }


def confusion_rows(reports: list[Report], names: list[str], classes: list[str]) -> list[tuple[object, ...]]:
    """Every client's matrices as a table of their cells that are not zero."""
    matrices = _joined(reports)
    clients = matrices.pop("client")
    cells = [
        (names[clients[row]], score, classes[truth], classes[predicted], int(counts[row, truth, predicted]))
        for score, counts in matrices.items()
        for row, truth, predicted in np.argwhere(counts)
    ]
    return [("client", "score", "truth", "prediction", "count"), *cells]

"""The clients that `recx personalize` has added to a run.

They have a file of their own. The federation's data, weights and scores are therefore the same as without them.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors
import torch

from recbole_ext.files import recorded_digests
from recbole_ext.runs.checkpoint import Weights, save_weights, section
from recbole_ext.runs.folder import Run, reading
from recbole_ext.sensing.samples import Samples

_ARRAYS = ("x", "y", "parts")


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
    path, added = run.added_file, dict[str, AddedClient]()
    if not path.exists() and not recorded_digests(run.folder).get(path.name):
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
    save_weights(run.added_file, tensors, clients=json.dumps([client.record for client in clients]))

"""The server's side of a sensing round: a mean of the uploads, weighted by the clients' training samples."""

from collections.abc import Callable
from typing import Any

import torch

from recbole_ext.federated.messages import Tensors, Upload

SAMPLES, CLIENTS = "samples", "clients"  # Among the metadata: (C) how many each client trained on, and its index.


class WeightedAveraging:
    """One round's aggregation of the uploads of sensing clients."""

    def __init__(self, server: Tensors, combine: Callable[[Tensors, Tensors], Tensors]) -> None:
        """`combine` takes the averaged state and all the uploads' metadata, and returns what else changes."""
        self._server, self._combine = server, combine
        self._sums: Tensors = {}
        self._metadata: list[Tensors] = []

    def add(self, upload: Upload) -> None:
        if len(upload.clients):
            self._metadata.append(upload.metadata | {CLIENTS: upload.clients})
            for name, value in upload.updates.items():
                weighted = torch.tensordot(upload.metadata[SAMPLES].double(), value.double(), 1)
                self._sums[name] = weighted + self._sums.get(name, 0)

    def finish(self) -> tuple[Tensors, dict[str, Any]]:
        if not self._metadata:
            return self._server, {}
        order = torch.cat([part[CLIENTS] for part in self._metadata]).argsort()  # Not that of their arrival.
        names = list(self._metadata[0])
        metadata = {name: torch.cat([part.pop(name) for part in self._metadata])[order] for name in names}
        server = self._server | {name: (total / metadata[SAMPLES].sum()).float() for name, total in self._sums.items()}
        return server | self._combine(server, metadata), {}

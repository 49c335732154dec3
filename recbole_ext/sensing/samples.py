"""Labelled sensor windows or images, partitioned among clients and split."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from recbole_ext.data.dataset import Part, stored_fields


@dataclass(frozen=True, eq=False)
class Samples:
    """N labelled samples, each with its client and its part."""

    x: np.ndarray  # (N, T, C) windows or (N, H, W, C) images, as they were read.
    y: np.ndarray  # (N) indices into `classes`.
    clients: np.ndarray  # (N) indices into `client_names`.
    parts: np.ndarray  # (N) values of Part. CONTEXT marks a sample that is not used.
    unseen: np.ndarray  # (clients) whether the client is held out of training and validation.
    mean: np.ndarray  # (C) of the training samples.
    deviation: np.ndarray  # (C) their standard deviation.
    classes: list[str]
    client_names: list[str]
    partition: str  # How the clients were made.
    channels: list[str] = field(default_factory=list)
    rate: float | None = None  # Hz
    reading: dict[str, Any] | None = None  # How `recx convert sensors` read the tables, for reading new ones.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[1:]

    def normalised(self, x: np.ndarray) -> np.ndarray:
        return (x.astype(np.float32) - self.mean) / self.deviation

    def training_rows(self) -> np.ndarray:
        return np.flatnonzero(self.parts == Part.TRAIN)

    def rows(self, part: Part, client: int) -> np.ndarray:
        return np.flatnonzero((self.parts == part) & (self.clients == client))

    def pooled_rows(self, part: Part, unseen: bool = False) -> np.ndarray:
        """The rows of all the clients that train or, if `unseen`, of all that are held out."""
        return np.flatnonzero((self.parts == part) & (self.unseen[self.clients] == unseen))

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, object]]:
        return stored_fields(vars(self))

    @classmethod
    def from_stored(cls, arrays: dict[str, Any], texts: dict[str, Any]) -> Self:
        return cls(**arrays, **texts)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.classes, self.client_names]).encode())
        for array in (self.y, self.clients, self.parts, self.unseen):
            digest.update(array.astype("<i8").data)
        digest.update(np.ascontiguousarray(self.x).data)
        return digest.hexdigest()

    def counts(self) -> dict[str, int]:
        return {
            "clients": int((~self.unseen).sum()),
            "classes": len(self.classes),
            "samples": len(self.x),
            "train_targets": len(self.training_rows()),
            "valid_cases": len(self.pooled_rows(Part.VALID)),
            "test_cases": len(self.pooled_rows(Part.TEST)),
            "unseen_clients": int(self.unseen.sum()),
            "unseen_cases": len(self.pooled_rows(Part.TEST, unseen=True)),
            "unused": int((self.parts == Part.CONTEXT).sum()),
        }

    def notes(self) -> list[str]:
        counts = self.counts()
        text = (
            "{clients:,} clients, {classes:,} classes: {train_targets:,} training, {valid_cases:,} validation and "
            "{test_cases:,} test samples."
        )
        if self.unseen.any():
            text += " {unseen_clients:,} more clients are held out, with {unseen_cases:,} samples."
        return [text.format(**counts)] if len(self.x) else []  # The server of real sites has no samples.

"""What a Flower message holds: a little JSON, and arrays as safetensors. Reading one executes nothing."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Packet:
    metadata: dict[str, Any]
    arrays: Arrays = field(default_factory=dict)

    def section(self, prefix: str) -> Arrays:
        return {name.removeprefix(prefix): value for name, value in self.arrays.items() if name.startswith(prefix)}

    def content(self) -> RecordDict:
        """All arrays travel as one, because Flower makes two requests for each."""
        joined = safetensors.numpy.save({name: np.asarray(value, order="C") for name, value in self.arrays.items()})
        arrays = ArrayRecord({"safetensors": Array(np.frombuffer(joined, np.uint8))})
        return RecordDict({"facts": ConfigRecord({"json": json.dumps(self.metadata)}), "arrays": arrays})

    @classmethod
    def of(cls, content: RecordDict) -> "Packet":
        joined = content.array_records["arrays"]["safetensors"].numpy().tobytes()
        return cls(json.loads(str(content.config_records["facts"]["json"])), safetensors.numpy.load(joined))


def as_arrays(tensors: dict[str, Any], prefix: str = "") -> Arrays:
    return {prefix + name: value.cpu().numpy() for name, value in tensors.items()}

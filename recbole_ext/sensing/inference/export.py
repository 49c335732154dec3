"""A classifier as an ONNX file: from samples in the data's own units to the classes' probabilities."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.errors import Unsupported
from recbole_ext.runs.export import FORMAT, ONNX_FILE, check_output, exporting, write_onnx
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.network import Network


class _Probabilities(nn.Module):
    def __init__(self, network: Network, data: Samples) -> None:
        super().__init__()
        self.network, self._mean, self._deviation = network, torch.tensor(data.mean), torch.tensor(data.deviation)

    def forward(self, x: Tensor) -> Tensor:
        return self.network((x - self._mean) / self._deviation).softmax(1)


def _samples(data: Samples, count: int) -> np.ndarray:
    """The run's own, or noise where it has none, as at the coordinator of real sites."""
    generator = np.random.default_rng(count)
    if len(data.x):
        return data.x[generator.integers(len(data.x), size=count)].astype(np.float32)
    return (data.mean + data.deviation * generator.normal(size=(count, *data.shape))).astype(np.float32)


def export_classifier(
    network: Network, data: Samples, about: dict[str, Any], output: Path, onnx: bool
) -> dict[str, Any]:
    """`network` is on the CPU."""
    if not onnx:
        raise Unsupported("A sensing run has no vectors to export, only its model. Add --onnx.")
    check_output(output, onnx)
    record = {"format": FORMAT, **about, "classes": data.classes, "shape": list(data.shape)}
    record |= {"channels": data.channels, "rate": data.rate}
    module, axes = _Probabilities(network, data), {"samples": {0: "count"}, "probabilities": {0: "count"}}
    checks = (({"samples": x}, module(torch.from_numpy(x)).numpy()) for x in (_samples(data, 1), _samples(data, 5)))
    with exporting(output, record) as folder:
        what = f"The network of {about['model']}"
        record["onnx"] = write_onnx(module, {"samples": _samples(data, 3)}, checks, axes, folder / ONNX_FILE, what)
    return record

"""A network's encoder as an ONNX file: from one history to the user's vector.

The model's own code is traced, on a layout of one sequence whose length is a tensor. The file is then run in ONNX
Runtime on other histories, and is kept only if it gives the model's vectors.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext import machine
from recbole_ext.data.dataset import BASKETS, SECONDS, Dataset
from recbole_ext.errors import Unsupported
from recbole_ext.next_item.batches import Batch, Lines, make_batch, windows_before
from recbole_ext.ops.layout import Bucket, Layout

_OPSET, _TOLERANCE = 17, 2e-3


class _OneHistory(Layout):
    """It has no `lengths` and no `offsets`, since a trace would take those for constants."""

    def __init__(self, positions: Tensor) -> None:
        self.positions, self.rows, self.last = positions, positions * 0, positions[-1:]
        self.buckets, self._masks = [Bucket(positions[None], positions[None] >= 0)], {}
        self.device, self.one_bucket = positions.device, False

    @cached_property
    def host_buckets(self) -> Any:
        return [(bucket.tokens, bucket.real) for bucket in self.buckets]

    def tensor(self, array: Any) -> Tensor:
        return array

    def spread(self, x: Tensor) -> list[Tensor]:
        return [x[None]]

    def collect(self, parts: Any) -> Tensor:
        return parts[0][0]


@dataclass(frozen=True)
class _Baskets(Lines):
    shares: Any = None  # (T, N) what each event adds to each token.

    def pool(self, x: Tensor) -> Tensor:
        return self.shares @ x


class _Encoder(nn.Module):
    def __init__(self, network: Any, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *inputs: Tensor) -> Tensor:
        given, network = dict(zip(self._names, inputs, strict=True)), self.network
        baskets = given["baskets"] if "baskets" in given else torch.ones_like(given["items"]).cumsum(0) - 1
        kept = baskets > baskets[-1] - network.max_seq_length
        items, baskets = given["items"][kept] + 1, baskets[kept] - baskets[kept][0]
        if masked := getattr(network, "cloze", None):  # It reads a token after the history.
            items, baskets = torch.cat([items, items[:1] * 0]), torch.cat([baskets, baskets[-1:] + 1])
        layout = _OneHistory(torch.arange(baskets[-1] + 1))  # type: ignore[call-overload]
        members = (layout.positions[:, None] == baskets).float()
        firsts = (baskets < layout.positions[:, None]).long().sum(1)
        columns = {SECONDS: given["times"][kept][firsts]} if "times" in given else {}
        lines = _Baskets(items, {}, shares=members / members.sum(1, keepdim=True).sqrt())
        batch = Batch(layout, items[firsts], layout.last, columns=columns, baskets=lines)
        return network.scored_states(network.states(batch) if masked else network.encode(batch))[0]


def _history(length: int, data: Dataset, names: list[str], seed: int) -> dict[str, np.ndarray]:
    """The inputs for a random history of so many events."""
    generator = np.random.default_rng(seed)
    steps = np.append(0, generator.random(length - 1) < (0.7 if "baskets" in names else 1))
    own = {"items": generator.integers(data.n_items - 1, size=length), "baskets": steps.cumsum()}
    own["times"] = 1.7e9 + (steps * generator.integers(1, 10**6, length)).cumsum()
    return {name: own[name] for name in names}


def _expected(network: Any, inputs: dict[str, np.ndarray]) -> np.ndarray:
    offsets = np.array([0, length := len(inputs["items"])])
    columns = {key: inputs[name] for key, name in ((BASKETS, "baskets"), (SECONDS, "times")) if name in inputs}
    data = Dataset([], [], [], offsets[:1], offsets, inputs["items"] + 1, np.zeros(length, np.int8), columns=columns)
    windows = windows_before(data, offsets[:1], offsets[1:], network.max_seq_length, network.pools_baskets)
    return network.scored_states(network.encode(make_batch(data, windows, torch.device("cpu"), targets=False)))[
        0
    ].numpy()


def _threshold(graph: Any, x: Any, limit: Any, value: Any) -> Any:
    limit, value = (graph.op("CastLike", number, x) for number in (limit, value))
    return graph.op("Where", graph.op("Greater", x, limit), x, value)


def _swap_last_axes(graph: Any, x: Any) -> Any:
    return graph.op("Einsum", x, equation_s="...ij->...ji")


def check_installed() -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise Unsupported("--onnx needs more packages. Install them with: pip install 'recbole-ext[onnx]'")


@torch.no_grad()
def write(network: Any, data: Dataset, name: str, path: Path) -> dict[str, Any]:
    """`network` is on the CPU. Returns what export.json says of the file."""
    import onnxruntime

    names = [
        "items",
        *["baskets"] * (data.baskets is not None and network.pools_baskets),
        *["times"] * network.needs_times,
    ]
    example = tuple(map(torch.from_numpy, _history(5, data, names, 0).values()))
    torch.onnx.register_custom_op_symbolic("aten::threshold", _threshold, _OPSET)
    torch.onnx.register_custom_op_symbolic("aten::mT", _swap_last_axes, _OPSET)
    try:
        with warnings.catch_warnings(action="ignore"), machine.kernels_of({"kernels": "reference"}):
            axes = {one: {0: "events"} for one in names}
            options: Any = {"input_names": names, "output_names": ["vector"], "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(_Encoder(network, names).eval(), example, path, opset_version=_OPSET, **options)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for length in (1, 2, 7, network.max_seq_length, 2 * network.max_seq_length + 3):
            inputs = _history(length, data, names, length)
            found, wanted = session.run(None, inputs)[0], _expected(network, inputs)
            if np.linalg.norm(found - wanted) > _TOLERANCE * np.linalg.norm(wanted):
                raise ValueError(f"its vector for a history of {length} items is another")
    except Exception as error:  # Tracing runs any model's code, and ONNX Runtime has errors of its own.
        reason = str(error).partition("\n")[0][:200] or "it needs other inputs"
        advice = "ONNX takes encoders that read item ids, baskets and, in HSTU, times. Leave out --onnx."
        raise Unsupported(f"The encoder of {name} cannot be written as ONNX ({reason}).", advice) from error
    return {"file": path.name, "inputs": names, "output": "vector"}

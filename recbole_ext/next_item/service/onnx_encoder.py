"""A network's encoder as an ONNX file: from one history to the user's vector.

The model's own code is traced, on a layout of one sequence whose length is a tensor. The file is then run in ONNX
Runtime on other histories, and is kept only if it gives the model's vectors.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.data.dataset import BASKETS, SECONDS, Dataset
from recbole_ext.next_item.batches import Batch, Lines, make_batch, windows_before
from recbole_ext.ops.layout import Bucket, Layout
from recbole_ext.runs.export import write_onnx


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


def write(network: Any, data: Dataset, name: str, path: Path) -> dict[str, Any]:
    """`network` is on the CPU. Returns what export.json says of the file."""
    has_baskets = data.baskets is not None and network.pools_baskets
    names = ["items", *["baskets"] * has_baskets, *["times"] * network.needs_times]
    lengths = 1, 2, 7, network.max_seq_length, 2 * network.max_seq_length + 3
    checks = ((inputs := _history(length, data, names, length), _expected(network, inputs)) for length in lengths)
    axes: dict[str, dict[int, str]] = {one: {0: "events"} for one in names} | {"vector": {}}
    advice = "ONNX takes encoders that read item ids, baskets and, in HSTU, times. Leave out --onnx."
    return write_onnx(
        _Encoder(network, names), _history(5, data, names, 0), checks, axes, path, f"The encoder of {name}", advice
    )

"""One user's click model as an ONNX file: from their history and some candidates to click probabilities."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.ctr.base import ClickModel
from recbole_ext.ctr.cases import PRIOR_EVENTS
from recbole_ext.ctr.data import DECAYS, ClickBatch, ClickSummaries
from recbole_ext.ctr.layers import ClientWeights
from recbole_ext.data.dataset import Dataset
from recbole_ext.errors import Unsupported
from recbole_ext.federated.messages import Tensors
from recbole_ext.runs.export import FORMAT, ONNX_FILE, Inputs, check_output, exporting, write_onnx


def _summaries(clicks: Tensor) -> Tensor:
    """(N) to (SUMMARIES), as `ClickSummaries` gives them after the last event."""
    centred, ones = clicks - 0.5, torch.ones_like(clicks)
    rate, ages = 0.5 + centred.sum() / (ones.sum() + PRIOR_EVENTS), ones.sum() - ones.cumsum(0)
    averages = (2 * (1 - decay) * (decay**ages * centred).sum() for decay in DECAYS)
    return torch.stack([(rate / (1 - rate)).log(), *averages])


class _OneUser(nn.Module):
    """Items are numbered from 0, in the order of items.parquet."""

    def __init__(self, model: ClickModel, shared: Tensors, private: Tensors, user: int) -> None:
        super().__init__()
        self.model, self._shared, self._private, self._user = model, shared, private, torch.tensor([user])

    def probabilities(self, items: Tensor, summaries: Tensor, candidates: Tensor) -> Tensor:
        window, weights = items[None, -self.model.max_seq_length :] + 1, ClientWeights(self._shared, self._private)
        unread = torch.empty(0)
        encoded = self.model.encode(weights, ClickBatch(self._user, window, window > 0, unread, unread, unread))
        state, asked = encoded.states[:, -1:], candidates[None] + 1
        return self.model.logits(weights, state, encoded.user, asked, summaries[None, None])[0].sigmoid()

    def forward(self, items: Tensor, clicks: Tensor, candidates: Tensor) -> Tensor:
        return self.probabilities(items, _summaries(clicks), candidates)


def _request(length: int, data: Dataset) -> Inputs:
    generator = np.random.default_rng(length)
    items, candidates = (generator.integers(data.n_items - 1, size=size) for size in (length, length % 5 + 1))
    return {"items": items, "clicks": generator.integers(2, size=length).astype(np.float32), "candidates": candidates}


def _checked(module: _OneUser, request: Inputs) -> tuple[Inputs, np.ndarray]:
    summaries = ClickSummaries(request["clicks"]).over(np.array(0), np.array(len(request["clicks"])))
    arrays = request["items"], summaries, request["candidates"]
    return request, module.probabilities(*map(torch.from_numpy, arrays)).numpy()


def export_user(
    model: ClickModel,
    weights: tuple[Tensors, Tensors],
    user: int,
    data: Dataset,
    about: dict[str, Any],
    output: Path,
    onnx: bool,
) -> dict[str, Any]:
    """`weights` are the shared ones, and the user's with a client axis of length 1. All is on the CPU."""
    from recbole_ext.io.frames import write_parquet  # Imports DuckDB.

    if not onnx:
        raise Unsupported(
            "A click run has no item vectors, since scores come from each user's private model. Add --onnx."
        )
    check_output(output, onnx)
    record, module = {"format": FORMAT, **about, "items": data.n_items - 1}, _OneUser(model, *weights, user)
    checks = (_checked(module, _request(length, data)) for length in (1, 2, 8, 2 * model.max_seq_length + 3))
    axes = {"items": {0: "events"}, "clicks": {0: "events"}, "candidates": {0: "count"}, "probabilities": {0: "count"}}
    with exporting(output, record) as folder:
        record["onnx"] = write_onnx(module, _request(7, data), checks, axes, folder / ONNX_FILE, about["model"])
        rows = zip(data.item_tokens[1:], data.titles[1:], strict=True)
        write_parquet(folder / "items.parquet", {"item": "VARCHAR", "title": "VARCHAR"}, rows)
    return record

"""A model's item and user vectors, for `recx similar` and for a vector database."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset
from recbole_ext.errors import Unsupported
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.blend.base import Blend
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.service import onnx_encoder
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import unit_vectors
from recbole_ext.ops.scores import ItemTable
from recbole_ext.runs.export import FORMAT, ONNX_FILE, check_output, exporting


def _network(model: Model) -> PackedRecommender | None:
    trained = model.trained if isinstance(model, Blend) else model
    return trained if isinstance(trained, PackedRecommender) else None


@torch.no_grad()
def directions(model: Model) -> Tensor | None:
    """(V, D) the scored item vectors at unit length, without BERT4Rec's bias. None if the model has none."""
    if (network := _network(model)) is None:
        return None
    vectors = network.scored_items().float()
    return unit_vectors(vectors[:, :-1] if getattr(network, "cloze", None) else vectors, 1e-12)


def _user_vectors(network: PackedRecommender, batch: Batch) -> Tensor:
    return network.scored_states(network.encode(batch)).float()


class Products(Model):
    """Scores as a vector database does."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network: Any = _network(model)
        self.pools_baskets = model.pools_baskets

    def scorer(self) -> Scorer:
        items = ItemTable(self.network.scored_items().float())
        return lambda batch: items(_user_vectors(self.network, batch))


def _check_products(network: PackedRecommender, items: Tensor, batch: Batch, name: str) -> None:
    """A user's class may compute its scores in another way."""
    products = _user_vectors(network, batch) @ items.T
    if offsets := network.seen_offsets(batch, 0):
        offsets.added_to(products)
    if network.trend_term:
        network.trend_term.add_to(products, batch)
    if not torch.allclose(products[:, 1:], network.scorer()(batch)[:, 1:].float(), rtol=1e-3, atol=1e-3):
        raise Unsupported(f"The scores of {name} are not products of two vectors, so it cannot be exported.")


def _left_out(model: Model, network: PackedRecommender, settings: NextItemSettings) -> Iterator[str]:
    if isinstance(model, Blend) and model.is_used():
        yield f"blend: {settings['blend']}"
    if network.repeat_term:
        yield "repeat_term: the term for items in the user's history"
    if network.trend_term:
        yield "trend_term: the term for the trend"
    if network.seen_offset:
        yield "seen_offset: the offset for items in the user's history"


@torch.no_grad()
def export(
    model: Model,
    data: Dataset,
    batches: Iterator[Batch],
    settings: NextItemSettings,
    output: Path,
    scores: Callable[[], dict[str, Any]],
    onnx: bool,
) -> dict[str, Any]:
    """`batches` hold the users' histories. What `scores` gives goes into the record."""
    from recbole_ext.io.frames import write_parquet  # Imports DuckDB.

    if (network := _network(model)) is None:
        raise Unsupported(
            f"{settings['model']} has no item vectors that recx can export. Use `recx recommend --output`."
        )
    check_output(output, onnx)
    items, first = network.scored_items().float(), next(batches)
    _check_products(network, items, first, settings["model"])

    def user_rows() -> Iterable[tuple[str, Any]]:
        for batch in itertools.chain([first], batches):
            assert batch.users is not None
            names = (data.user_tokens[user] for user in batch.users.tolist())
            yield from zip(names, _user_vectors(network, batch).cpu().numpy(), strict=True)

    record = {"format": FORMAT, "model": settings["model"], "dataset": settings["dataset"], "metric": "inner product"}
    record |= {"dimensions": items.shape[1], "items": data.n_items - 1, "users": data.n_users - 1}
    record |= {"not_in_vectors": list(_left_out(model, network, settings))} | scores()
    with exporting(output, record) as folder:
        if onnx:
            on_cpu = network if items.device.type == "cpu" else copy.deepcopy(network).cpu()
            record["onnx"] = onnx_encoder.write(on_cpu, data, settings["model"], folder / ONNX_FILE)
        rows = zip(data.item_tokens[1:], data.titles[1:], items[1:].cpu().numpy(), strict=True)
        write_parquet(folder / "items.parquet", {"item": "VARCHAR", "title": "VARCHAR", "vector": "FLOAT[]"}, rows)
        write_parquet(folder / "users.parquet", {"user": "VARCHAR", "vector": "FLOAT[]"}, user_rows())
    return record

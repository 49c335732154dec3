"""Ranks of targets. Each history is encoded once, and every protocol reads the same scores.

A tile's scores (B, items) come in two forms with the same answers. A left-out item has the score -inf.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from recbole_ext import distributed
from recbole_ext.data.dataset import SECONDS, Dataset
from recbole_ext.errors import NotFinite
from recbole_ext.next_item.batches import Batch, groups, make_batch, prefixes
from recbole_ext.next_item.evaluation.candidates import Candidates
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.models.interface import ProductScorer, Scorer
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import to_device
from recbole_ext.ops.scores import ItemTable, best_items, count_at_least, leave_out
from recbole_ext.ops.softmax import Offsets

MISSED = 10**9  # The rank of a target that no list may hold, whatever its length.
_TILE_SCORES = 2**22  # Scores held at once, unless that is fewer than _TILE_ROWS rows.
_TILE_ROWS = 64
_CELL_COST = 64  # A score that is computed alone costs about as much as this many in a product.
_TILE_TOKENS, _MOST_TOKENS = 2**12, 2**15
_MOST_GPU_SCORES, _MOST_GPU_TOKENS = 2**28, 2**18


def checked_scores(scores: Tensor) -> Tensor:
    """(M, items) in float32, with -inf for padding."""
    scores = scores.detach().float()
    scores[:, 0] = -torch.inf
    if scores.amax(1).isnan().any():
        raise NotFinite("The model's scores hold NaN, so they cannot be ranked. Try a lower learning_rate.")
    return scores


class HeldScores:
    """Every score is in memory. `pool` (items) is a mask of the items that may be ranked, or None for all."""

    def __init__(self, scores: Tensor, pool: Tensor | None) -> None:
        self._scores = checked_scores(scores)
        leave_out(self._scores, None if pool is None else ~pool)

    def leave_out(self, rows: Tensor, items: Tensor) -> None:
        leave_out(self._scores, seen=(rows, items))

    def at(self, items: Tensor) -> Tensor:
        """(B, n) to (B, n)."""
        return self._scores.gather(1, items)

    def count_at_least(self, limits: Tensor) -> Tensor:
        """(B, 1) finite limits to (B)."""
        return count_at_least(self._scores, limits)

    def best(self, k: int, among: Tensor | None) -> Tensor:
        """(B, k) the best of all items, or of those `among` (B, n)."""
        if among is None or not k:
            return best_items(self._scores, k)[1]
        return best_items(torch.full_like(self._scores, -torch.inf).scatter_(1, among, self.at(among)), k)[1]


class ProductScores:
    """Scores are products of states (B, D) with a table, except in a few cells. They are computed when asked for."""

    def __init__(self, table: ItemTable, states: Tensor, offsets: Offsets | None, pool: Tensor | None) -> None:
        self._table, self._states, self._items = table, states, len(table.vectors)
        self._pool = torch.arange(self._items) > 0 if pool is None else pool
        self._counted: Tensor | None = None
        # The exceptions, sorted by row x items + item. The last is of no row, and ends every search.
        self._keys, self._values = torch.tensor([len(states) * self._items]), torch.zeros(1)
        if offsets:
            rows, items, kinds = offsets.cells(states.device)
            self._change(rows, items, table.at(states, rows, items) + offsets.amounts[kinds].float())

    def _change(self, rows: Tensor, items: Tensor, values: Tensor) -> None:
        keys, order = torch.cat([rows * self._items + items, self._keys]).sort(stable=True)
        newest = torch.cat([torch.ones(1, dtype=torch.bool), keys[1:] != keys[:-1]])
        self._keys, self._values = keys[newest], torch.cat([values, self._values])[order[newest]]

    def leave_out(self, rows: Tensor, items: Tensor) -> None:
        self._change(rows, items, torch.full(rows.shape, -torch.inf))

    def at(self, items: Tensor) -> Tensor:
        rows = torch.arange(len(items))[:, None].expand_as(items)
        scores = self._table.at(self._states, rows.flatten(), items.flatten()).view_as(items)
        if len(self._keys) > 1:
            places = torch.searchsorted(self._keys, keys := rows * self._items + items)
            scores = torch.where(self._keys[places] == keys, self._values[places], scores)
        return scores.masked_fill_(~self._pool[items], -torch.inf)

    def count_at_least(self, limits: Tensor) -> Tensor:
        """A later call must have the same limits, or -inf for some. The count for such a row has no meaning."""
        if self._counted is None:
            self._counted = self._table.count_at_least(self._states, limits, self._pool)
        rows, items = self._keys[:-1] // self._items, self._keys[:-1] % self._items
        products, least = self._table.at(self._states, rows, items), limits[rows, 0]
        change = (self._values[:-1] >= least).long() - (products >= least).long()
        return self._counted.index_add(0, rows, change * self._pool[items])

    def best(self, k: int, among: Tensor | None) -> Tensor:
        assert not k, "lists need HeldScores"
        return torch.empty(len(self._states), 0, dtype=torch.long)


Scores = HeldScores | ProductScores


@dataclass(frozen=True)
class Ranking:
    """One entry per case."""

    ranks: np.ndarray  # From 1, or MISSED. A tie counts against the target.
    candidates: np.ndarray  # How many items were ranked, the target included.
    top: np.ndarray  # (cases, k) the best items; 0 where there are fewer than k.

    def __getitem__(self, cases: np.ndarray) -> "Ranking":
        return Ranking(self.ranks[cases], self.candidates[cases], self.top[cases])


def tiles(
    lengths: np.ndarray, n_items: int, settings: NextItemSettings, device: torch.device, holds_scores: bool = True
) -> Iterator[slice]:
    """Runs of histories that are small enough to encode and score at once: for the CPU's cache, or a GPU's memory."""
    scores, tokens = _TILE_SCORES, _TILE_TOKENS
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        scores, tokens = min(_MOST_GPU_SCORES, memory // 128), min(_MOST_GPU_TOKENS, memory // 2**17)
    rows = max(_TILE_ROWS, scores // n_items)
    if not holds_scores:  # Each tile reads the whole item table, so a large table needs many rows.
        rows, tokens = settings["eval_batch_size"], max(tokens, min(_MOST_TOKENS, n_items // 16))
    return groups(np.maximum(lengths, tokens / min(rows, settings["eval_batch_size"])), tokens)


def batch_for_ranking(data: Dataset, cases: np.ndarray, settings: NextItemSettings, device: torch.device) -> Batch:
    """The histories of the events `cases`. Of those events it holds only the times, if the settings ask for that."""
    batch = make_batch(data, prefixes(data, cases, settings["MAX_ITEM_LIST_LENGTH"]), device, targets=False)
    if settings.get("use_target_time") and data.seconds is not None:
        batch.target_columns[SECONDS] = data.seconds[cases]
    return batch


def _rank_tile(
    scores: Scores, targets: Tensor, cases: np.ndarray, protocol: Protocol, candidates: Candidates, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The three fields of a `Ranking`, for targets (B)."""
    own, items = scores.at(targets[:, None]), None
    if protocol.sampler:
        items = torch.cat([targets[:, None], to_device(candidates.negatives(cases, protocol), targets.device)], 1)
        values = scores.at(items)
        if protocol.masks:
            items[:, 1:].masked_fill_(values[:, 1:] == -torch.inf, 0)
        ranks, sizes = ((values >= own) & (items > 0)).sum(1), (items > 0).sum(1)
    else:
        ranks, sizes = scores.count_at_least(own), torch.from_numpy(candidates.sizes(cases, protocol.masks))
    return ranks.masked_fill(own[:, 0] == -torch.inf, MISSED), sizes, scores.best(k, items)


def _rank_under_all(
    scores: Scores, targets: Tensor, cases: np.ndarray, protocols: Sequence[Protocol], candidates: Candidates, k: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Seen items are masked in place, so the protocols that keep them go first."""
    ranked = {one: _rank_tile(scores, targets, cases, one, candidates, k) for one in protocols if not one.masks}
    if masking := [one for one in protocols if one.masks]:
        scores.leave_out(*(to_device(x, targets.device) for x in candidates.seen(cases)))
        ranked |= {one: _rank_tile(scores, targets, cases, one, candidates, k) for one in masking}
    return [ranked[one] for one in protocols]


def rank_cases(
    scorer: Scorer,
    data: Dataset,
    cases: np.ndarray,
    protocols: Sequence[Protocol],
    settings: NextItemSettings,
    device: torch.device,
    k: int = 0,
) -> list[Ranking]:
    """Rank the events `cases` under each protocol. With k > 0, keep the top k items too.

    Under torchrun the processes take the tiles in turn, and each ends with the whole result.
    """
    by_products = None
    if isinstance(scorer, ProductScorer) and scorer.has_kernels and len(cases) and not k:
        # The scores of negatives and of seen items are then computed one by one.
        negatives, seen = sum(one.negatives for one in protocols if one.sampler), (cases - data.first_of(cases)).mean()
        by_products = scorer if (negatives + 2 * seen) * _CELL_COST < data.n_items else None
    return rank_alternatives(lambda batch: [scorer(batch)], 1, data, cases, protocols, settings, device, k, by_products)


@torch.no_grad()
def rank_alternatives(
    scorer: Callable[[Batch], Iterable[Tensor]],
    count: int,
    data: Dataset,
    cases: np.ndarray,
    protocols: Sequence[Protocol],
    settings: NextItemSettings,
    device: torch.device,
    k: int,
    by_products: ProductScorer | None = None,
) -> list[Ranking]:
    """The same for a scorer that gives `count` sets of scores: all the protocols of the first, then of the next.

    `by_products` takes the place of a scorer of one set. With it, no tile of scores is held.
    """
    windows = prefixes(data, cases, settings["MAX_ITEM_LIST_LENGTH"])
    shapes = (len(cases),), (len(cases),), (len(cases), k)
    rankings = [Ranking(*(np.empty(shape, np.int64) for shape in shapes)) for _ in range(count * len(protocols))]
    pools: dict[int | None, np.ndarray] = {None: np.arange(len(cases))}
    if data.domains is not None and settings["candidates"] == "domain":
        of_cases = data.domains[cases]
        pools = {int(domain): np.flatnonzero(of_cases == domain) for domain in np.unique(of_cases)}

    def scores_of(batch: Batch, pool: Tensor | None) -> Iterable[Scores]:
        if by_products:
            states, offsets = by_products.factors(batch)
            # Otherwise the held scores say what is wrong.
            if states.isfinite().all() and states.shape[1] == by_products.table.vectors.shape[1]:
                return [ProductScores(by_products.table, states, offsets, pool)]
        return (HeldScores(scores, pool) for scores in scorer(batch))

    def my_tiles() -> Iterator[tuple[np.ndarray, list[Ranking]]]:
        for domain, members in pools.items():
            candidates = Candidates(data, settings["eval_seed"], domain)
            pool = None if candidates.pool[1:].all() else to_device(candidates.pool, device)
            spans = tiles((windows.end - windows.start)[members], data.n_items, settings, device, not by_products)
            for span in distributed.share_of_rank(spans):
                tile = members[span]
                batch, ranked = batch_for_ranking(data, cases[tile], settings, device), []
                targets = batch.layout.tensor(data.items[cases[tile]]).long()
                for scores in scores_of(batch, pool):
                    ranked += _rank_under_all(scores, targets, cases[tile], protocols, candidates, k)
                yield tile, [Ranking(*(x.cpu().numpy() for x in fields)) for fields in ranked]

    done = my_tiles()
    if distributed.size() > 1:
        with distributed.synchronised_errors():
            mine = list(done)
        done = chain(*distributed.gather(mine))
    for tile, parts in done:
        for ranking, part in zip(rankings, parts, strict=True):
            ranking.ranks[tile], ranking.candidates[tile], ranking.top[tile] = part.ranks, part.candidates, part.top
    return rankings

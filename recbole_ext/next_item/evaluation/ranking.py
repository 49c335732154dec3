"""Ranks of targets. Each history is encoded once, and every protocol reads the same scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_ext import distributed
from recbole_ext.arrays import groups, run_numbers, run_starts
from recbole_ext.data.dataset import SECONDS, Dataset, Split
from recbole_ext.data.domains import MAX_DOMAINS
from recbole_ext.data.replay import Replay
from recbole_ext.next_item.batches import Batch, Windows, make_batch, windows_before
from recbole_ext.next_item.evaluation.candidates import Candidates
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.scores import HeldScores, ProductScores, Scores
from recbole_ext.next_item.models.interface import ProductScorer, Scorer
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import to_device

MISSED = 10**9  # The rank of a target that no list may hold, whatever its length.
FOLDS = 3  # Users are in as many groups, for cross-validation within the validation cases.
_TILE_SCORES = 2**22  # Scores held at once, unless that is fewer than _TILE_ROWS rows.
_TILE_ROWS = 64
_CELL_COST = 64  # A score that is computed alone costs about as much as this many in a product.
_TILE_TOKENS, _MOST_TOKENS = 2**12, 2**15
_MOST_GPU_SCORES, _MOST_GPU_TOKENS = 2**28, 2**18


_Ranked = tuple[Tensor, Tensor, Tensor]  # The last three fields of a `Ranking`.


@dataclass(frozen=True)
class Ranking:
    """One entry per target. The targets of a case are places in one list."""

    cases: np.ndarray  # Equal for the targets of one case.
    ranks: np.ndarray  # From 1, or MISSED.
    candidates: np.ndarray  # How many items were ranked, the target included.
    top: np.ndarray  # (targets, k) the best items; 0 where there are fewer than k.

    def __getitem__(self, targets: np.ndarray) -> "Ranking":
        return Ranking(*(values[targets] for values in vars(self).values()))

    @classmethod
    def of_misses(cls, cases: np.ndarray, n_items: int, k: int) -> "Ranking":
        return cls(
            cases, np.full(len(cases), MISSED), np.full(len(cases), n_items), np.zeros((len(cases), k), np.int64)
        )

    def fill(self, targets: np.ndarray, other: "Ranking") -> None:
        self.ranks[targets], self.candidates[targets], self.top[targets] = other.ranks, other.candidates, other.top

    def count_cases(self) -> int:
        return len(np.unique(self.cases))


def by_domain(data: Dataset, settings: NextItemSettings) -> bool:
    """Whether each target is ranked against its own domain's items. A basket is then a case in each domain."""
    return data.domains is not None and settings["candidates"] == "domain"


def case_numbers(data: Dataset, targets: np.ndarray, settings: NextItemSettings) -> np.ndarray:
    baskets = data.basket_of(targets).astype(np.int64)
    return baskets * MAX_DOMAINS + np.asarray(data.domains)[targets] if by_domain(data, settings) else baskets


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


class Tile(NamedTuple):
    """Some cases that are scored at once."""

    batch: Batch  # It has no targets. Of their events it holds only the times, if the settings ask for that.
    members: np.ndarray  # (N) the targets, as indices into those that were asked for.
    targets: np.ndarray  # (N) their events.
    rows: np.ndarray  # (N) each one's case, ascending.
    candidates: Candidates

    @property
    def firsts(self) -> np.ndarray:
        """(B) each case's first target."""
        return self.targets[run_starts(self.rows)]


@dataclass(frozen=True)
class Asking:
    """How a model is asked about held-out events."""

    data: Dataset
    settings: NextItemSettings
    device: torch.device
    pooled: bool = True  # Whether the model pools baskets.
    replay: Replay | None = None  # If the model reads counts that move, or if they release new items.
    is_cart: bool = False

    def _runs(self, targets: np.ndarray) -> Iterator[tuple[int | None, np.ndarray]]:
        """Indices of the targets that have one set of candidates, with their domain. They are in time order."""
        data, order = self.data, np.arange(len(targets))
        keys = [np.asarray(data.domains)[targets] if by_domain(data, self.settings) else np.zeros_like(targets)]
        if self.replay:
            order = np.argsort(moments := self.replay.moments_of(data, targets), kind="stable")
            keys += [moments] if self.replay.refresh else []
        order = order[np.argsort(keys[0][order], kind="stable")]
        for run in np.split(order, np.unique(np.concatenate([run_starts(key[order]) for key in keys])))[1:]:
            yield int(keys[0][run[0]]) if by_domain(data, self.settings) else None, run

    def _batch(self, windows: Windows, firsts: np.ndarray, candidates: Candidates) -> Batch:
        data, pool = self.data, candidates.pool
        batch = make_batch(data, windows, self.device, targets=False)
        if self.settings.get("use_target_time") and data.seconds is not None:
            batch.target_columns[SECONDS] = data.seconds[firsts]
        moments = self.replay.moments_of(data, firsts) if self.replay else None
        if self.replay and self.replay.refresh and moments is not None:
            pool = pool & ~self.replay.unreleased(moments[0])
        left_out = None if pool[1:].all() else to_device(~pool, self.device)
        batch = (
            replace(batch, folds=data.sequence_of(firsts) % FOLDS) if data.parts[firsts[0]] == Split.VALID else batch
        )
        return replace(batch, replay=self.replay, moments=moments, left_out=left_out, is_cart=self.is_cart)

    def tiles(self, targets: np.ndarray, holds_scores: bool = True, shared: bool = False) -> Iterator[Tile]:
        """Of the ascending `targets`. With `shared`, the processes under torchrun take them in turn."""
        data, length = self.data, self.settings["MAX_ITEM_LIST_LENGTH"]
        candidates = cache(partial(Candidates, data, self.settings["eval_seed"]))

        def spans() -> Iterator[tuple[int | None, np.ndarray, Windows]]:
            for domain, run in self._runs(targets):
                bounds = np.append(run_starts(ends := data.history_end(targets[run])), len(run))
                windows = windows_before(data, data.first_of(ends := ends[bounds[:-1]]), ends, length, self.pooled)
                for span in tiles(windows.lengths(data), data.n_items, self.settings, self.device, holds_scores):
                    yield domain, run[bounds[span.start] : bounds[span.stop]], windows[span]

        for domain, members, windows in distributed.share_of_rank(spans()) if shared else spans():
            rows = run_numbers(data.basket_of(own := targets[members]))
            batch = self._batch(windows, own[run_starts(rows)], candidates(domain))
            yield Tile(batch, members, own, rows, candidates(domain))


def _among_negatives(scores: Scores, tile: Tile, rows: Tensor, items: Tensor, protocol: Protocol, k: int) -> _Ranked:
    """A case's targets are ranked together, against one set of negatives. A tie counts against a target."""
    own, drawn = scores.at(rows, items), to_device(tile.candidates.negatives(tile.firsts, protocol), items.device)
    cases = torch.arange(len(drawn), device=items.device)[:, None]
    values, before, sizes = scores.at(cases, drawn), torch.zeros_like(rows), torch.ones_like(rows)
    if len(items) > len(drawn):
        drawn.masked_fill_(torch.isin(cases << 32 | drawn, rows << 32 | items), 0)
        order = own.argsort(descending=True, stable=True)
        before[order[rows[order].argsort(stable=True)]] = torch.arange(len(rows), device=items.device)
        before, sizes = before - torch.searchsorted(rows, rows), rows.bincount()[rows]
    if protocol.masks:
        drawn.masked_fill_(values == -torch.inf, 0)
    ranks = 1 + before + ((values[rows] >= own[:, None]) & (drawn[rows] > 0)).sum(1)
    among = torch.cat([rows, cases.expand_as(drawn).flatten()]), torch.cat([items, drawn.flatten()])
    return ranks.masked_fill(own == -torch.inf, MISSED), sizes + (drawn > 0).sum(1)[rows], scores.best(k, among)[rows]


def _rank_tile(scores: Scores, tile: Tile, asking: Asking, protocol: Protocol, k: int) -> Ranking:
    rows, items = (to_device(x, asking.device).long() for x in (tile.rows, asking.data.items[tile.targets]))
    if protocol.sampler:
        ranks, sizes, top = _among_negatives(scores, tile, rows, items, protocol, k)
    else:
        own, in_order = scores.at(rows, items), asking.settings["equal_scores"] == "as_listed"
        ranks = scores.count_ahead(rows, own, items if in_order else torch.full_like(items, asking.data.n_items))
        ranks, top = ranks.masked_fill(own == -torch.inf, MISSED), scores.best(k, None)[rows]
        sizes = torch.from_numpy(tile.candidates.sizes(tile.firsts, tile.targets, tile.rows, protocol.masks))
    return Ranking(tile.rows, *(x.cpu().numpy() for x in (ranks, sizes, top)))


def _rank_under_all(scores: Scores, tile: Tile, asking: Asking, protocols: Sequence[Protocol], k: int) -> list[Ranking]:
    """Seen items are masked in place, so the protocols that keep them go first."""
    if asking.is_cart:
        scores.leave_out(*(to_device(x, asking.device) for x in tile.batch.past.last_baskets()))
    ranked = {one: _rank_tile(scores, tile, asking, one, k) for one in protocols if not one.masks}
    if masking := [one for one in protocols if one.masks]:
        scores.leave_out(*(to_device(x, asking.device) for x in tile.candidates.seen(tile.firsts)))
        ranked |= {one: _rank_tile(scores, tile, asking, one, k) for one in masking}
    return [ranked[one] for one in protocols]


def rank_targets(
    scorer: Scorer, asking: Asking, targets: np.ndarray, protocols: Sequence[Protocol], k: int = 0
) -> list[Ranking]:
    """Ranks these events under each protocol. With k > 0, it keeps the top k items too.

    Under torchrun the processes take the tiles in turn, and each ends with the whole result.
    """
    data, by_products = asking.data, None
    single = len(targets) and data.count_cases(targets) == len(targets)
    if isinstance(scorer, ProductScorer) and scorer.has_kernels and single and not k:
        # The scores of negatives and of seen items are then computed one by one.
        negatives = sum(one.negatives for one in protocols if one.sampler)
        seen = (targets - data.first_of(targets)).mean()
        by_products = scorer if (negatives + 2 * seen) * _CELL_COST < data.n_items else None
    return rank_alternatives(lambda batch: [scorer(batch)], 1, asking, targets, protocols, k, by_products)


@torch.no_grad()
def rank_alternatives(
    scorer: Callable[[Batch], Iterable[Tensor]],
    count: int,
    asking: Asking,
    targets: np.ndarray,
    protocols: Sequence[Protocol],
    k: int,
    by_products: ProductScorer | None = None,
) -> list[Ranking]:
    """The same for a scorer that gives `count` sets of scores: all the protocols of the first, then of the next.

    `by_products` takes the place of a scorer of one set. With it, no tile of scores is held.
    """
    cases = case_numbers(asking.data, targets, asking.settings)
    shapes = len(cases), len(cases), (len(cases), k)
    rankings = [Ranking(cases, *(np.zeros(x, np.int64) for x in shapes)) for _ in range(count * len(protocols))]

    def scores_of(batch: Batch) -> Iterable[Scores]:
        if by_products:
            states, offsets = by_products.factors(batch)
            # Otherwise the held scores say what is wrong.
            if states.isfinite().all() and states.shape[1] == by_products.table.vectors.shape[1]:
                return [ProductScores(by_products.table, states, offsets, batch.left_out)]
        return (HeldScores(scores, batch.left_out) for scores in scorer(batch))

    with distributed.synchronised_errors():
        for tile in asking.tiles(targets, not by_products, shared=True):
            parts = (one for x in scores_of(tile.batch) for one in _rank_under_all(x, tile, asking, protocols, k))
            for ranking, part in zip(rankings, parts, strict=True):
                ranking.fill(tile.members, part)
    for values in (x for ranking in rankings for x in (ranking.ranks, ranking.candidates, ranking.top)):
        distributed.add_up(values)  # Each target is 0 on all ranks but one.
    return rankings

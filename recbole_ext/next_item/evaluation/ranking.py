"""Ranks of targets. Each history is encoded once, and every protocol reads the same scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from recbole_ext import distributed
from recbole_ext.data.dataset import SECONDS, Dataset
from recbole_ext.errors import RecxError
from recbole_ext.next_item.batches import Batch, groups, make_batch, prefixes
from recbole_ext.next_item.evaluation.candidates import Candidates
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.models.interface import Scorer
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.scores import best_items, count_at_least, leave_out

MISSED = 10**9  # The rank of a target that no list may hold, whatever its length.
_TILE_SCORES = 2**22  # Scores held at once, unless that is fewer than _TILE_ROWS rows.
_TILE_ROWS = 64
_TILE_TOKENS = 2**12


@dataclass(frozen=True)
class Ranking:
    """One entry per case."""

    ranks: np.ndarray  # From 1, or MISSED. A tie counts against the target.
    candidates: np.ndarray  # How many items were ranked, the target included.
    top: np.ndarray  # (cases, k) the best items; 0 where there are fewer than k.

    def __getitem__(self, cases: np.ndarray) -> "Ranking":
        return Ranking(self.ranks[cases], self.candidates[cases], self.top[cases])


def tiles(lengths: np.ndarray, n_items: int, settings: NextItemSettings) -> Iterator[slice]:
    """Runs of histories that are small enough to encode and score at once."""
    rows = min(settings["eval_batch_size"], max(_TILE_ROWS, _TILE_SCORES // n_items))
    return groups(np.maximum(lengths, _TILE_TOKENS / rows), _TILE_TOKENS)


def batch_for_ranking(data: Dataset, cases: np.ndarray, settings: NextItemSettings, device: torch.device) -> Batch:
    """The histories of the events `cases`. Of those events it holds only the times, if the settings ask for that."""
    batch = make_batch(data, prefixes(data, cases, settings["MAX_ITEM_LIST_LENGTH"]), device, targets=False)
    if settings.get("use_target_time") and data.seconds is not None:
        batch.target_columns[SECONDS] = data.seconds[cases]
    return batch


def checked_scores(scores: Tensor) -> Tensor:
    """(M, items) in float32, with -inf for padding."""
    scores = scores.detach().float()
    scores[:, 0] = -torch.inf
    if scores.amax(1).isnan().any():
        raise RecxError("The model's scores hold NaN, so they cannot be ranked. Try a lower learning_rate.")
    return scores


def _rank_tile(
    scores: Tensor, targets: Tensor, cases: np.ndarray, protocol: Protocol, candidates: Candidates, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The three fields of a `Ranking`, for scores (B, items) and targets (B)."""
    own = scores.gather(1, targets[:, None])
    if protocol.sampler:
        negatives = torch.as_tensor(candidates.negatives(cases, protocol), device=scores.device)
        if protocol.masks:
            negatives = negatives.masked_fill(scores.gather(1, negatives) == -torch.inf, 0)
        items = torch.cat([targets[:, None], negatives], 1)
        ranks, sizes = ((scores.gather(1, items) >= own) & (items > 0)).sum(1), (items > 0).sum(1)
        if k:
            scores = torch.full_like(scores, -torch.inf).scatter_(1, items, scores.gather(1, items))
    else:
        ranks = count_at_least(scores, own)
        sizes = torch.as_tensor(candidates.sizes(cases, protocol.masks), device=scores.device)
    return ranks.masked_fill(own[:, 0] == -torch.inf, MISSED), sizes, best_items(scores, k)[1]


def _rank_under_all(
    scores: Tensor, targets: Tensor, cases: np.ndarray, protocols: Sequence[Protocol], candidates: Candidates, k: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Seen items are masked in place, so the protocols that keep them go first."""
    ranked = {one: _rank_tile(scores, targets, cases, one, candidates, k) for one in protocols if not one.masks}
    if masking := [one for one in protocols if one.masks]:
        rows, items = (torch.as_tensor(x, device=scores.device) for x in candidates.seen(cases))
        leave_out(scores, seen=(rows, items))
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
    return rank_alternatives(lambda batch: [scorer(batch)], 1, data, cases, protocols, settings, device, k)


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
) -> list[Ranking]:
    """The same for a scorer that gives `count` sets of scores: all the protocols of the first, then of the next."""
    windows = prefixes(data, cases, settings["MAX_ITEM_LIST_LENGTH"])
    shapes = (len(cases),), (len(cases),), (len(cases), k)
    rankings = [Ranking(*(np.empty(shape, np.int64) for shape in shapes)) for _ in range(count * len(protocols))]
    pools: dict[int | None, np.ndarray] = {None: np.arange(len(cases))}
    if data.domains is not None and settings["candidates"] == "domain":
        of_cases = data.domains[cases]
        pools = {int(domain): np.flatnonzero(of_cases == domain) for domain in np.unique(of_cases)}

    def my_tiles() -> Iterator[tuple[np.ndarray, list[Ranking]]]:
        for domain, members in pools.items():
            candidates = Candidates(data, settings["eval_seed"], domain)
            outside = None if candidates.pool[1:].all() else torch.as_tensor(~candidates.pool, device=device)
            spans = tiles((windows.end - windows.start)[members], data.n_items, settings)
            for span in distributed.share_of_rank(spans):
                tile = members[span]
                batch, ranked = batch_for_ranking(data, cases[tile], settings, device), []
                targets = batch.layout.tensor(data.items[cases[tile]]).long()
                for scores in map(checked_scores, scorer(batch)):
                    leave_out(scores, outside)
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

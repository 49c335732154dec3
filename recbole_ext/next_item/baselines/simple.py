"""PersonalPop, TIFUKNN and Trending: the simple rules that a model has to beat on a real log."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy import ndarray
from torch import Tensor

from recbole_ext.arrays import ranges
from recbole_ext.config.kinds import AUTO
from recbole_ext.data.append_events import only_events
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.pairs import training_events
from recbole_ext.data.replay import Replay, by_moment
from recbole_ext.data.settings import DAY, duration
from recbole_ext.next_item.baselines.counting import CountingModel
from recbole_ext.next_item.batches import Batch, Past
from recbole_ext.next_item.evaluation.per_case import case_scores, comparable
from recbole_ext.next_item.evaluation.protocols import Protocol, sample_of_cases
from recbole_ext.next_item.evaluation.ranking import Asking, rank_alternatives
from recbole_ext.next_item.models.interface import Scorer
from recbole_ext.next_item.own_items import OwnItems
from recbole_ext.ops.layout import on_host
from recbole_ext.ops.sparse_rows import Mixes, add_sums
from recbole_ext.progress import Progress
from recbole_ext.significance import LEVEL, estimate

_TREND_HALF_LIVES = ("7d", "5m", "15m", "1h", "4h", "12h", "1d", "3d", "14d", "30d", "90d", "365d")  # A tie: the first.
_OWN_HALF_LIVES = (None, 32.0, 16.0, 8.0, 4.0, 2.0, 1.0)
_CASES_FOR_CHOOSING = 4000


def _validation_scores(asking: Asking, scorers: Sequence[Scorer]) -> ndarray:
    """(scorers, cases) on a sample of the validation cases, of which there may be none."""
    settings, data = asking.settings, asking.data
    targets = sample_of_cases(data, data.targets(Split.VALID), _CASES_FOR_CHOOSING, settings["eval_seed"])
    protocols, metric = [Protocol.of(settings, "valid")], comparable(settings["valid_metric"])
    found = rank_alternatives(
        lambda batch: (one(batch) for one in scorers), len(scorers), asking, targets, protocols, 0
    )
    return np.array([case_scores(one.ranks, one.cases, metric) if len(targets) else [] for one in found])


def trending_scores(replay: Replay, moment: float, half_life: float) -> ndarray:
    """(V) the logarithm of each item's decayed count. Its whole count orders the items that have long had no event."""
    decayed, ever = replay.trend(moment, (half_life, np.inf))
    return np.log(decayed + 1e-9 * ever + 1e-12).astype(np.float32)


class _WithHalfLife(CountingModel):
    """The half-life is among its weights, because validation may have chosen it."""

    reads_trend = True
    half_life: Tensor

    def __init__(self, config: Any, dataset: Any) -> None:
        super().__init__(config, dataset)
        self.register_buffer("half_life", torch.tensor(torch.inf, dtype=torch.float64, device="cpu"))
        self._replay = Replay(dataset.data, config, training_only=True)

    def _by_trend(self, batch: Batch, scores: Callable[[Replay, float], ndarray]) -> ndarray:
        """(M, V) from a function that gives the scores of one moment. A bare batch is read after training."""
        replay, out = batch.replay or self._replay, np.empty((len(batch.at), self.n_items), np.float32)
        for moment, rows in by_moment(np.full(len(out), replay.now) if batch.moments is None else batch.moments):
            out[rows] = scores(replay, moment)
        return out

    def scorer_with(self, half_life: float) -> Scorer:
        raise NotImplementedError

    def scorer(self) -> Scorer:
        return self.scorer_with(self.half_life.item())


class Trending(_WithHalfLife):
    """The logarithm of each item's exponentially decayed count over all users."""

    def scorer_with(self, half_life: float) -> Scorer:
        def scores(batch: Batch) -> Tensor:
            return batch.layout.tensor(self._by_trend(batch, partial(trending_scores, half_life=half_life)))

        return scores

    def choose(self, asking: Asking) -> dict[str, Any]:
        if (chosen := self.settings["trend_half_life"]) == AUTO:
            least = np.inf if asking.data.seconds is None else (self._replay.refresh or 0) / 2
            options = {text: seconds for text in _TREND_HALF_LIVES if (seconds := duration(text) or 0) >= least}
            options = options or {_TREND_HALF_LIVES[-1]: np.inf}
            scores = _validation_scores(asking, [self.scorer_with(seconds) for seconds in options.values()])
            chosen = list(options)[scores.sum(1).argmax()]
        self.half_life.fill_(duration(chosen) or np.inf)
        return {"trend_half_life": chosen}


class PersonalPop(_WithHalfLife):
    """The user's own count of baskets with the item. Recent best sellers break ties, and fill the list."""

    log_scores = False

    def scorer_with(self, half_life: float) -> Scorer:
        def best_sellers(replay: Replay, moment: float) -> ndarray:
            """Between 0 and 1."""
            scores = trending_scores(replay, moment, self.settings["recent_days"] * DAY)
            return np.searchsorted(np.sort(scores), scores) / len(scores)

        def scores(batch: Batch) -> Tensor:
            out = self._by_trend(batch, best_sellers)
            own = OwnItems(batch.past, None, lookback=len(batch.past.data.items))
            tie_break = out[own.rows, own.items] * (0.5 if half_life == np.inf else 1e-3)
            out[own.rows, own.items] = 1 + own.decayed(half_life) + tie_break
            return batch.layout.tensor(out)

        return scores

    def choose(self, asking: Asking) -> dict[str, Any]:
        """Plain counts stay unless a half-life is significantly better."""
        if (chosen := self.settings["own_half_life"]) == AUTO:
            scores = _validation_scores(asking, [self.scorer_with(option or np.inf) for option in _OWN_HALF_LIVES])
            best = int(scores.sum(1).argmax())
            chosen = _OWN_HALF_LIVES[best] if best and estimate(scores[[best]], scores[:1]).p_value < LEVEL else None
        self.half_life.fill_(chosen or np.inf)
        return {"own_half_life": chosen}


class TIFUKNN(CountingModel):
    """A user's decayed item frequencies, mixed with their nearest users' (Hu et al., SIGIR 2020).

    Its matrix has a row for each user.
    """

    log_scores = False

    def _vectors(self, past: Past) -> Any:
        """(M, V) sparse. Where the baskets do not divide evenly, the later groups have one more."""
        (data, firsts, ends), settings = past, self.settings
        events, rows = ranges(firsts, ends - firsts), np.repeat(np.arange(len(ends)), ends - firsts)
        back = (data.basket_of(ends) - 1)[rows] - data.basket_of(events)
        changes = (np.diff(rows, prepend=-1) != 0) | (np.diff(back, prepend=-1) != 0)
        distinct = changes | (np.diff(data.items[events], prepend=-1) != 0)  # A basket's equal items are neighbours.
        baskets = (data.basket_of(ends) - data.basket_of(firsts))[rows]
        count = np.minimum(baskets, settings["tifu_groups"])
        size, larger = np.divmod(baskets, count)
        in_larger = back < larger * (size + 1)
        group = np.where(in_larger, back // (size + 1), (back - larger) // size)  # From the last.
        weights = (
            settings["tifu_basket_decay"] ** back * settings["tifu_group_decay"] ** group / (size + in_larger) / count
        )
        cells = rows[distinct], data.items[events[distinct]]
        return scipy.sparse.csr_array((weights[distinct].astype(np.float32), cells), (len(ends), self.n_items))

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        known = only_events(sample := data.sample(), training_events(sample))
        chosen = np.flatnonzero(np.diff(known.sequence_users, append=-1))  # Each user's last sequence.
        users, most = data.n_users - 1 if data.is_large else len(chosen), min(len(chosen), self.settings["tifu_users"])
        if users > most:
            progress.warn(f"TIFUKNN finds neighbours among {most:,} of {users:,} users. See tifu_users.")
            chosen = np.sort(np.random.default_rng(self.settings["control_seed"]).permutation(chosen)[:most])
        vectors = self._vectors(Past(known, known.offsets[chosen], known.offsets[chosen + 1])).tocoo()
        cells = known.sequence_users[chosen][vectors.row], vectors.col
        return np.zeros(self.n_items), [scipy.sparse.csr_array((vectors.data, cells), (data.n_users, self.n_items))]

    def scorer(self) -> Scorer:
        everyone, bias, alpha = self.rows().matrix(self.n_items), self.bias.cpu().numpy(), self.settings["tifu_alpha"]
        users = np.flatnonzero(np.diff(everyone.indptr))
        others = everyone[users]
        squares = (others * others).sum(1)

        def scores(batch: Batch) -> Tensor:
            own = self._vectors(batch.past).toarray()
            closeness = torch.from_numpy(np.ascontiguousarray((2 * (others @ own.T) - squares[:, None]).T))
            if batch.users is not None:  # Nobody is their own neighbour.
                closeness[torch.from_numpy(on_host(batch.users)[batch.rows, None] == users)] = -torch.inf
            values, nearest = closeness.topk(min(self.settings["tifu_neighbours"], len(users)))
            shares = (values > -torch.inf) / (values > -torch.inf).sum(1, keepdim=True).clamp(min=1)
            rows = np.repeat(np.arange(len(own)), nearest.shape[1])
            mixes = Mixes.of(rows, users[nearest.flatten().numpy()], (1 - alpha) * shares.flatten().numpy(), len(own))
            return batch.layout.tensor(add_sums(alpha * own + bias, self.rows(), mixes))

        return scores

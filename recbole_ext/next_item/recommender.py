"""A trained run, ready to recommend and to be scored again. It needs only its own folder."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.domains import usual_domains
from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import checked_scores, tiles
from recbole_ext.next_item.models.build import build_model
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.new_items import with_new_items
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import Layout
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import load_weights
from recbole_ext.runs.folder import Run
from recbole_ext.runs.lists import ListingRun, Recommendation, look_up

_USERS_AT_ONCE = 4096  # Whose histories are looked up before any of them is scored.


class _History(NamedTuple):
    user: int  # 0 for a new one.
    items: np.ndarray
    seconds: np.ndarray | None
    domains: np.ndarray | None


class Recommender(ListingRun):
    """A next-item run that recommends for known users and for new histories."""

    _settings: NextItemSettings

    def __init__(self, run: Run, device: str, new_items: Path | None, progress: Progress) -> None:
        super().__init__(run, device, progress)
        if new_items:
            self._served = with_new_items(self._trained, new_items, self._settings, progress)

    def _model(self, weights: Path, data: Dataset, settings: NextItemSettings) -> Model:
        with torch.random.fork_rng(devices=[]):
            model = build_model(settings, data, self._device)
        load_weights(weights, model, new_items=data.n_items - self._trained.n_items)
        return model.eval().requires_grad_(False)

    @cached_property
    def _scorer(self) -> Scorer:
        refitted = self._settings["refit"] and self._run.refit_file.exists()
        weights = self._run.refit_file if refitted else self._run.best_file
        return self._model(weights, self._served, self._settings | {"embedding_noise": 0.0}).scorer()

    @cached_property
    def _usual_domains(self) -> np.ndarray:
        return usual_domains(self._served)

    def _report(self, settings: NextItemSettings, part: Part) -> dict[str, Any]:
        """Refitted weights have seen the held-out events, so they are never scored."""
        data, protocols = self._trained, [Protocol.of(settings, part.name.lower())]
        model = self._model(self._run.best_file, data, settings)
        [outcome] = evaluate(model, data, part, protocols, settings, self._device, self._progress)
        return outcome.report(data, settings)

    def recommend(
        self,
        history: Sequence[str],
        k: int = 10,
        *,
        keep_seen: bool = False,
        only_new: bool = False,
        domain: str | None = None,
        times: Sequence[float] | None = None,
    ) -> list[Recommendation]:
        """The best k next items after these item ids, oldest first. `times` are their epoch seconds."""
        items = look_up(history, self._item_index, "item")
        if not items:
            raise InputError("The history is empty. Give at least one item id.")
        seconds = None if times is None else np.array(times, np.float64)
        if seconds is not None and not (
            len(seconds) == len(items) and np.isfinite(seconds).all() and (np.diff(seconds) >= 0).all()
        ):
            raise InputError(f"Give {len(items)} times, one for each item of the history, oldest first.")
        labels = None if self._served.domains is None else self._usual_domains[items]
        return self._top(
            [_History(0, np.array(items), seconds, labels)], k, keep_seen, self._left_out(only_new, domain)
        )[0]

    def recommend_users(
        self,
        users: Sequence[str] | None = None,
        k: int = 10,
        *,
        keep_seen: bool = False,
        only_new: bool = False,
        domain: str | None = None,
    ) -> Iterator[tuple[str, list[Recommendation]]]:
        """Each user's id and best k items after their whole history, a batch at a time. None means all users."""
        data = self._served
        advice = " For a new user, give their history."
        chosen = range(1, data.n_users) if users is None else look_up(users, self._user_index, "user", advice)
        left_out = self._left_out(only_new, domain)
        for start in range(0, len(chosen), _USERS_AT_ONCE):
            yield from self._lists_of(chosen[start : start + _USERS_AT_ONCE], k, keep_seen, left_out)

    def _lists_of(
        self, chosen: Sequence[int], k: int, keep_seen: bool, left_out: Tensor | None
    ) -> Iterator[tuple[str, list[Recommendation]]]:
        data = self._served
        spans = [data.events_of(user) for user in chosen]
        lengths = np.minimum([len(span) for span in spans], self._settings["MAX_ITEM_LIST_LENGTH"])
        for tile in tiles(lengths, data.n_items, self._settings):
            histories = [
                _History(user, data.items[span], *(None if x is None else x[span] for x in (data.seconds, data.labels)))
                for user, span in zip(chosen[tile], spans[tile], strict=True)
            ]
            lists = self._top(histories, k, keep_seen, left_out)
            yield from zip((data.user_tokens[user] for user in chosen[tile]), lists, strict=True)

    def _batch(self, histories: list[_History]) -> Batch:
        length = self._settings["MAX_ITEM_LIST_LENGTH"]
        layout = Layout([min(len(history.items), length) for history in histories], self._device)
        times = [history.seconds[-length:] for history in histories if history.seconds is not None]
        labels = [history.domains[-length:] for history in histories if history.domains is not None]
        return Batch(
            layout,
            items=layout.tensor(np.concatenate([history.items[-length:] for history in histories])).long(),
            at=layout.last,
            users=layout.tensor(np.array([history.user for history in histories])),
            seconds=np.concatenate(times) if times else None,
            domains=layout.tensor(np.concatenate(labels)).long() if labels else None,
        )

    def _top(
        self, histories: list[_History], k: int, keep_seen: bool, left_out: Tensor | None
    ) -> list[list[Recommendation]]:
        scores = checked_scores(self._scorer, self._batch(histories))
        if not keep_seen:
            seen = [self._served.items_seen_by(one.user) if one.user else one.items for one in histories]
            whole = Layout([len(items) for items in seen], self._device)
            scores[whole.rows, whole.tensor(np.concatenate(seen)).long()] = -torch.inf
        return self._lists(scores, k, left_out)

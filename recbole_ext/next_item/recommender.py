"""A trained run, ready to recommend and to be scored again. It needs only its own folder."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.data.dataset import SECONDS, Columns, Dataset, Part
from recbole_ext.data.domains import usual_domains
from recbole_ext.errors import InputError, some
from recbole_ext.next_item.batches import Windows, make_batch
from recbole_ext.next_item.counting.blend import load_model
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import checked_scores, tiles
from recbole_ext.next_item.event_types import event_codes
from recbole_ext.next_item.loading import wanted_columns
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.new_items import with_new_items
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import Layout
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.listing import ListingRun, Recommendation, look_up

_USERS_AT_ONCE = 4096  # Whose histories are looked up before any of them is scored.


class Recommender(ListingRun):
    """A next-item run that recommends for known users and for new histories."""

    _settings: NextItemSettings

    def __init__(self, run: Run, device: str, new_items: Path | None, progress: Progress) -> None:
        super().__init__(run, device, progress)
        if new_items:
            with machine.SERVING:
                self._served = with_new_items(self._trained, new_items, self._settings, progress)

    def _model(self, weights: Path, data: Dataset, settings: NextItemSettings) -> Model:
        return load_model(weights, settings, data, self._device, data.n_items - self._trained.n_items, self._progress)

    @property
    def _tested_file(self) -> Path:
        return self._run.with_valid_file if self._settings["fit_validation"] else self._run.best_file

    @cached_property
    def _scorer(self) -> Scorer:
        run = self._run
        weights = run.refit_file if self._settings["refit"] else self._tested_file
        if not weights.exists() and not run.result_file.exists():
            self._progress.warn(f"There is no {weights} yet, so the model that has not seen the latest events answers.")
            weights = run.best_file
        return self._model(weights, self._served, self._settings | {"embedding_noise": 0.0}).scorer()

    @cached_property
    def _required_event_columns(self) -> set[str]:
        return self._served.columns.keys() & wanted_columns(self._settings)[0]

    @cached_property
    def _usual_domains(self) -> np.ndarray:
        return usual_domains(self._served)

    def _report(self, settings: NextItemSettings, part: Part) -> dict[str, Any]:
        """Refitted weights have seen the held-out events, so they are never scored."""
        data, protocols = self._trained, [Protocol.of(settings, part.name.lower())]
        model = self._model(self._tested_file if part == Part.TEST else self._run.best_file, data, settings)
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
        events: Sequence[str] | None = None,
    ) -> list[Recommendation]:
        """The best k next items after these item ids, oldest first.

        `times` are their epoch seconds, and `events` their event types.
        """
        items = look_up(history, self._item_index, "item")
        if not items:
            raise InputError("The history is empty. Give at least one item id.")
        seconds = None if times is None else np.array(times, np.float64)
        if seconds is not None and not (
            len(seconds) == len(items) and np.isfinite(seconds).all() and (np.diff(seconds) >= 0).all()
        ):
            raise InputError(f"Give {len(items)} times, one for each item of the history, oldest first.")
        columns = self._event_column(events, len(items))
        if names := sorted(self._required_event_columns - columns.keys()):
            raise InputError(f"This model reads {some(names)} of each event, so it serves known users only.")
        ids, offsets, parts = np.array(items), np.array([0, len(items)]), np.zeros(len(items), np.int8)
        data = replace(self._served, owners=np.zeros(1, int), offsets=offsets, items=ids, parts=parts, columns=columns)
        domains = None if self._served.domains is None else self._usual_domains[items]
        data = data.with_columns(seconds=seconds, domains=domains)
        return next(self._lists_of(data, [0], k, keep_seen, self._left_out(only_new, domain)))

    def _event_column(self, events: Sequence[str] | None, length: int) -> Columns:
        column = self._settings["EVENT_FIELD"]
        if events is None and not self._settings.get("use_events"):
            return {}
        if column not in self._served.columns:
            raise InputError("This run has no event types, so --events does not apply.")
        if events is None or len(events) != length:
            raise InputError(f"This model reads event types. Give {length} with --events, one for each item.")
        return {column: event_codes(self._served, column, events)}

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
            part = chosen[start : start + _USERS_AT_ONCE]
            lists = self._lists_of(data, part, k, keep_seen, left_out)
            yield from zip((data.user_tokens[user] for user in part), lists, strict=True)

    def _lists_of(
        self, data: Dataset, users: Sequence[int], k: int, keep_seen: bool, left_out: Tensor | None
    ) -> Iterator[list[Recommendation]]:
        start, end = np.array([(span.start, span.stop) for span in map(data.events_of, users)]).T
        windows = Windows(np.maximum(start, end - self._settings["MAX_ITEM_LIST_LENGTH"]), end, np.ones_like(end))
        for tile in tiles(windows.end - windows.start, data.n_items, self._settings):
            batch = make_batch(data, windows[tile], self._device, targets=False)
            if self._settings.get("use_target_time"):
                batch.target_columns[SECONDS] = np.full(len(batch.at), time.time())
            with machine.SERVING, torch.no_grad():
                scores = checked_scores(self._scorer(batch))
            if not keep_seen:
                seen = [data.items_seen_by(user) for user in users[tile]]
                whole = Layout([len(items) for items in seen], self._device)
                scores[whole.rows, whole.tensor(np.concatenate(seen)).long()] = -torch.inf
            yield from self._lists(scores, k, left_out)

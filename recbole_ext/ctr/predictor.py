"""A federated click run, answering with each user's private model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.ctr.client_layers import ClientWeights
from recbole_ext.ctr.later_events import report_on
from recbole_ext.ctr.strategy import ClickStrategy
from recbole_ext.data.dataset import Part
from recbole_ext.errors import InputError
from recbole_ext.federated.guarantee import privacy_warnings
from recbole_ext.federated.job import best_federation
from recbole_ext.federated.local import LocalEngine
from recbole_ext.federated.rounds import Federation
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.ids import look_up
from recbole_ext.runs.listing import ListingRun, Query


class ClickPredictor(ListingRun):
    """A click run that gives click probabilities, and lists of the items that a user is likeliest to click."""

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        super().__init__(run, device, progress)
        if self._settings["noise_multiplier"] and run.result_file.exists():
            for warning in privacy_warnings(run.result()):
                progress.warn(warning)

    @cached_property
    def _federation(self) -> Federation:
        return best_federation(self._run, self._settings, self._trained, self._device)

    def _report(self, settings: Any, part: Part) -> dict[str, Any]:
        federation = best_federation(self._run, settings, self._trained, self._device)
        return federation.strategy.describe(federation.reports(part), part)

    def _report_on(self, settings: Any) -> dict[str, Any]:
        return report_on(self._run, self._trained, settings, self._device, self._progress)

    @torch.no_grad()
    def _probabilities(self, user: int, items: Tensor) -> Tensor:
        """After the user's whole history."""
        with machine.SERVING:
            strategy, engine = self._federation.strategy, self._federation.engine
        assert isinstance(strategy, ClickStrategy) and isinstance(engine, LocalEngine)
        weights = ClientWeights(self._federation.server, engine.private_of(np.array([user - 1])))
        batch = strategy.batches.before(np.array([self._trained.events_of(user).stop]), open_ended=True)
        return strategy.model.last_logits(weights, batch, items[None].to(self._device))[0].sigmoid()

    def predict(self, users: Sequence[str], items: Sequence[str]) -> list[float]:
        """The probability that each user clicks the item beside them, if it is the next that they are shown."""
        who = np.array(look_up(users, self._user_index, "user"))
        what = torch.tensor(look_up(items, self._item_index, "item"))
        if len(who) != len(what):
            raise InputError(f"There are {len(who)} users and {len(what)} items. Give them in pairs.")
        probabilities, order = torch.empty(len(who)), np.argsort(who, kind="stable")
        for pairs in np.split(order, np.flatnonzero(np.diff(who[order])) + 1) if len(who) else ():
            probabilities[pairs] = self._probabilities(int(who[pairs[0]]), what[pairs]).cpu()
        return probabilities.tolist()

    def history_query(self, *request: Any, **options: Any) -> NoReturn:
        raise InputError("A federated run answers with a user's private model, so it needs --user, not a new history.")

    def recommend(self, history: Sequence[str], k: int = 10, **options: Any) -> NoReturn:
        self.history_query()

    def _no_vectors(self, *request: Any, **options: Any) -> NoReturn:
        raise InputError("In a federated run, scores come from each user's private model, and not from item vectors.")

    recommend_histories, similar, export = history_query, _no_vectors, _no_vectors

    @cached_property
    def _kinds(self) -> tuple[Tensor, np.ndarray]:
        """Items with the same features have the same score: one item of each kind, and each item's kind."""
        assert self._trained.item_features is not None
        _, kinds, kind_of = np.unique(self._trained.item_features, axis=0, return_index=True, return_inverse=True)
        return torch.from_numpy(kinds), kind_of.ravel()

    def _scores(self, queries: Sequence[Query]) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Click probabilities."""
        for place, query in enumerate(queries):
            scores = self._probabilities(query.user, self._kinds[0])[self._kinds[1]]
            scores[0] = -torch.inf
            yield [place], scores[None]

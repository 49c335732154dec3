"""A federated click run, answering with each user's private model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.ctr.client_layers import ClientWeights
from recbole_ext.ctr.strategy import ClickStrategy
from recbole_ext.data.dataset import Part
from recbole_ext.errors import InputError
from recbole_ext.federated.guarantee import privacy_warnings
from recbole_ext.federated.job import best_federation
from recbole_ext.federated.local import LocalEngine
from recbole_ext.federated.rounds import Federation
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.listing import ListingRun, Recommendation, look_up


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

    def recommend(self, history: Sequence[str], k: int = 10, **options: Any) -> list[Recommendation]:
        raise InputError("A federated run answers with a user's private model, so it needs --user, not a new history.")

    def recommend_users(
        self,
        users: Sequence[str] | None = None,
        k: int = 10,
        *,
        keep_seen: bool = False,
        only_new: bool = False,
        domain: str | None = None,
    ) -> Iterator[tuple[str, list[Recommendation]]]:
        """Each user's id and the k items that they are likeliest to click. None means all users."""
        data, left_out = self._trained, self._left_out(only_new, domain)
        assert data.item_features is not None
        # Items with the same features have the same score.
        _, kinds, kind_of = np.unique(data.item_features, axis=0, return_index=True, return_inverse=True)
        for user in range(1, data.n_users) if users is None else look_up(users, self._user_index, "user"):
            scores = self._probabilities(user, torch.from_numpy(kinds))[kind_of.ravel()]
            scores[[0, *([] if keep_seen else data.items_seen_by(user).tolist())]] = -torch.inf
            yield data.user_tokens[user], self._lists(scores[None], k, left_out)[0]

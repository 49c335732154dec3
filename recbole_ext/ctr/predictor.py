"""A federated click run, which answers with each user's private model, and can be scored on later events."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.ctr.data import load_clicks
from recbole_ext.ctr.export import export_user
from recbole_ext.ctr.layers import ClientWeights
from recbole_ext.ctr.strategy import ClickStrategy
from recbole_ext.data import append_events
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.errors import BadArgument, NoData, Unsupported
from recbole_ext.federated.job import best_federation, build_strategy
from recbole_ext.federated.rounds import Federation, LocalEngine
from recbole_ext.io.ids import look_up
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import read_weights, section
from recbole_ext.runs.folder import Run
from recbole_ext.serving.lists import ListingRun, Query


def report_on(run: Run, known: Dataset, settings: Any, device: torch.device, progress: Progress) -> dict[str, Any]:
    """A new user has no private model and a new item no features, so `predict` refuses both. They are left out."""
    reading = append_events.settings_for_later_log(settings, known, progress)
    log = load_clicks(reading | {"item_features": [], "user_features": [], "DOMAIN_FIELD": None}, progress)
    past = replace(known, parts=np.where(known.parts > Split.TRAIN, Split.CONTEXT, known.parts).astype(np.int8))
    whole = append_events.continued(past, log, settings, progress)
    data = append_events.only_events(whole, (whole.event_users() < known.n_users) & (whole.items < known.n_items))
    counts = append_events.later_counts(known, whole) | {"test_cases": len(data.targets(Split.TEST))}
    counts["left_out"] = counts["later_events"] - counts["test_cases"]
    progress.note(append_events.COUNTS_IN_WORDS.format(**counts))
    if not counts["test_cases"]:
        raise NoData(f"No later event of {settings['dataset']} has both a user and an item that the run knows.")
    if counts["left_out"]:
        progress.warn(f"{counts['left_out']:,} events of new users or items have no prediction, and are not scored.")
    assert data.seconds is not None
    tied = np.append(False, np.diff(data.seconds) == 0)
    tied[data.offsets[:-1]] = False
    data = replace(append_events.in_terms_of(known, data), split=f"{data.split}, known users and items").with_columns(
        tied=tied
    )
    federation = best_federation(run, settings, data, device)
    return federation.strategy.describe(federation.reports(Split.TEST), Split.TEST) | {"counts": counts}


class ClickPredictor(ListingRun):
    """A click run that gives click probabilities, and lists of the items that a user is likeliest to click."""

    _scale = "probability"

    @cached_property
    def _federation(self) -> Federation:
        return best_federation(self._run, self._settings, self._trained, self._device)

    def _report(self, settings: Any, part: Split) -> dict[str, Any]:
        federation = best_federation(self._run, settings, self._trained, self._device)
        return federation.strategy.describe(federation.reports(part), part)

    def _report_on(self, settings: Any) -> dict[str, Any]:
        return report_on(self._run, self._trained, settings, self._device, self._progress)

    @torch.no_grad()
    def _probabilities(self, user: int, items: Tensor) -> Tensor:
        """After the user's whole history."""
        with machine.turn(self._settings):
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
            raise BadArgument(f"There are {len(who)} users and {len(what)} items. Give them in pairs.")
        probabilities, order = torch.empty(len(who)), np.argsort(who, kind="stable")
        for pairs in np.split(order, np.flatnonzero(np.diff(who[order])) + 1) if len(who) else ():
            probabilities[pairs] = self._probabilities(int(who[pairs[0]]), what[pairs]).cpu()
        return probabilities.tolist()

    def history_query(self, *request: Any, **options: Any) -> NoReturn:
        raise Unsupported("A federated run answers with a user's private model, so it needs --user, not a new history.")

    def recommend(self, history: Sequence[str], k: int = 10, **options: Any) -> NoReturn:
        self.history_query()

    def _no_vectors(self, *request: Any, **options: Any) -> NoReturn:
        raise Unsupported("In a federated run, scores come from each user's private model, and not from item vectors.")

    recommend_histories = history_query
    similar = nearest = audience = _no_vectors

    def export(self, output: str | Path, onnx: bool = True, client: str | None = None) -> dict[str, Any]:
        """Writes a user's model as model.onnx. Without `client`, it is a new user's, with initial private weights."""
        with machine.turn(self._settings), torch.random.fork_rng(devices=[]):
            strategy: Any = build_strategy(self._settings, self._trained, torch.device("cpu"))
            stored, user = read_weights(self._run.best_file), 0
            private = {name: value[None] for name, value in strategy.initial_private().items()}
            if client is not None:
                self.task.require_cases(self._run, self._settings)
                [user] = look_up([client], self._user_index, "user")
                private = {name: value[user - 1 : user] for name, value in section(stored, "clients/").items()}
            about = {"model": self._settings["model"], "dataset": self._settings["dataset"], "client": client}
            weights = section(stored, "server/"), private
            return export_user(strategy.model, weights, user, self._trained, about, Path(output), onnx)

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

"""A trained run, ready to recommend and to be scored again. It needs only its own folder."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from recbole_ext.config.schema import EVALUATION_KEYS
from recbole_ext.config.settings import Layer, amend
from recbole_ext.data.dataset import Part
from recbole_ext.data.packing import Batch, Layout
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.evaluation.evaluate import evaluate
from recbole_ext.evaluation.protocols import Protocol
from recbole_ext.evaluation.ranking import best_items, checked_scores, tiles
from recbole_ext.models.build import build_model, choose_device
from recbole_ext.models.interface import Model, Scorer
from recbole_ext.progress import SILENT, Progress
from recbole_ext.training.checkpoint import load_weights
from recbole_ext.training.run import Run


class Recommendation(NamedTuple):
    item: str
    title: str
    score: float


def _look_up(tokens: Sequence[str], index: dict[str, int], kind: str, advice: str = "") -> list[int]:
    if isinstance(tokens, str):
        raise InputError(f"Give a list of {kind} ids, not the text {quoted(tokens)}.")
    if unknown := [token for token in dict.fromkeys(tokens) if str(token) not in index]:
        raise InputError(f"This run does not know the {kind} {some(map(quoted, unknown))}.{advice}")
    return [index[str(token)] for token in tokens]


class Recommender:
    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        if not run.best_file.exists():
            raise InputError(f"{run.folder} has no {run.best_file.name} yet. Go on with `recx train --resume`.")
        if not run.result_file.exists():
            progress.warn(f"{run.folder} is not finished. These are its best weights so far.")
        self._run, self._progress = run, progress
        self._settings = amend(run.settings(), [{"device": device}], {"device"}, progress)
        self._device = choose_device(self._settings)
        self._data = run.data()

    def _model(self, weights: Path) -> Model:
        with torch.random.fork_rng(devices=[]):
            model = build_model(self._settings, self._data, self._device)
        load_weights(weights, model)
        return model.eval().requires_grad_(False)

    @cached_property
    def _scorer(self) -> Scorer:
        refitted = self._settings["refit"] and self._run.refit_file.exists()
        return self._model(self._run.refit_file if refitted else self._run.best_file).scorer()

    @cached_property
    def _user_index(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._data.user_tokens) if index}

    @cached_property
    def _item_index(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._data.item_tokens) if index}

    def evaluate(self, *settings: Layer) -> dict[str, Any]:
        """`protocol` and `test`, as in result.json. Never uses refitted weights, which have seen the test cases."""
        chosen = amend(self._settings, settings, EVALUATION_KEYS, self._progress)
        if not len(self._data.targets(Part.TEST)):
            raise InputError(f"{self._run.folder} has no test cases.")
        model, protocols = self._model(self._run.best_file), [Protocol.of(chosen, "test")]
        [outcome] = evaluate(model, self._data, Part.TEST, protocols, chosen, self._device, self._progress)
        return outcome.report(self._data, chosen)

    def recommend(self, history: Sequence[str], k: int = 10, *, keep_seen: bool = False) -> list[Recommendation]:
        """The best k next items after these item ids, oldest first."""
        items = _look_up(history, self._item_index, "item")
        if not items:
            raise InputError("The history is empty. Give at least one item id.")
        return self._top([np.array(items)], [0], k, keep_seen)[0]

    def recommend_users(
        self, users: Sequence[str] | None = None, k: int = 10, *, keep_seen: bool = False
    ) -> Iterator[tuple[str, list[Recommendation]]]:
        """Each user's id and best k items after their whole history, a batch at a time. None means all users."""
        data = self._data
        advice = " For a new user, give their history."
        chosen = range(1, data.n_users) if users is None else _look_up(users, self._user_index, "user", advice)
        spans = [data.events_of(user) for user in chosen]
        lengths = np.minimum([len(span) for span in spans], self._settings["MAX_ITEM_LIST_LENGTH"])
        for tile in tiles(lengths, data.n_items, self._settings):
            histories = [data.items[span.start : span.stop] for span in spans[tile]]
            lists = self._top(histories, chosen[tile], k, keep_seen)
            yield from zip((data.user_tokens[user] for user in chosen[tile]), lists, strict=True)

    def _top(
        self, histories: list[np.ndarray], users: Sequence[int], k: int, keep_seen: bool
    ) -> list[list[Recommendation]]:
        if k < 1:
            raise InputError(f"k is {k}: should be at least 1.")
        recent = [history[-self._settings["MAX_ITEM_LIST_LENGTH"] :] for history in histories]
        layout = Layout([len(history) for history in recent], self._device)
        items = layout.tensor(np.concatenate(recent)).long()
        scores = checked_scores(self._scorer, Batch(layout, items, layout.last, users=layout.tensor(np.array(users))))
        if not keep_seen:
            whole = Layout([len(history) for history in histories], self._device)
            scores[whole.rows, whole.tensor(np.concatenate(histories)).long()] = -torch.inf
        values, best = best_items(scores, min(k, scores.shape[1]))
        tokens, titles = self._data.item_tokens, self._data.titles
        return [
            [Recommendation(tokens[item], titles[item], score) for item, score in zip(*row, strict=True) if item]
            for row in zip(best.tolist(), values.tolist(), strict=True)
        ]


def load(run: str | Path, *, device: str = "auto", progress: Progress = SILENT) -> Recommender:
    """Open a run folder."""
    return Recommender(Run.open(Path(run)), device, progress)

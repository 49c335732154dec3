"""What an opened run of any task has: its settings, its data, and the means to score it again or to list items."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, amend
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.domains import find_domain
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.ops.scores import best_items
from recbole_ext.progress import Progress
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import task_of


class OpenedRun:
    """A run that has weights to serve. It needs only its own folder."""

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        if not run.best_file.exists():
            raise InputError(f"{run.folder} has no {run.best_file.name} yet. Go on with `recx train --resume`.")
        if not run.result_file.exists():
            progress.warn(f"{run.folder} is not finished: it has no result.json. These are its best weights so far.")
        self._run, self._progress = run, progress
        self._settings = amend(run.settings(), [{"device": device}], Mark.EVALUATION, progress)
        self._device, self.task = choose_device(self._settings), task_of(self._settings["model"])
        self._trained = run.data(self.task.Data)
        if warning := run.unchecked():
            progress.warn(warning)
        if edited := run.provenance().source_change(self._settings["model"]):
            progress.warn(f"{edited} since {run.folder} was trained. Its weights now run in the changed code.")

    def _require_clients(self) -> None:
        if self.task.federated and self._settings["flower_address"]:
            raise InputError(f"The clients of {self._run.folder} are at its sites. Use the run folder at each site.")

    def _report(self, settings: Any, part: Part) -> dict[str, Any]:
        raise NotImplementedError

    def evaluate(self, *settings: Layer, valid: bool = False) -> dict[str, Any]:
        """Scores the best weights again. Returns `protocol` and `test`, or `valid`, as result.json has them."""
        self._require_clients()
        chosen = amend(self._settings, settings, Mark.EVALUATION, self._progress)
        part = Part.VALID if valid else Part.TEST
        if not self._trained.counts()[f"{part.name.lower()}_cases"]:
            raise InputError(f"{self._run.folder} has no {part.name.lower()} cases.")
        with machine.SERVING:
            report = self._report(chosen, part)
        if chosen == self._settings and not valid and self._run.result_file.exists():
            self._check_scores(report["test"])
        return report

    def _check_scores(self, scores: dict[str, float]) -> None:
        """This notices what no digest covers: a run of the first release, or a change in a library."""
        for name, then in self._run.result().get("test", {}).items():
            if not math.isclose(now := scores.get(name, then), then, rel_tol=1e-3, abs_tol=1e-4):
                self._progress.warn(
                    f"{name} is {now} now, and {then} in {self._run.result_file}. Unless another device explains that, "
                    f"the model's code, {self._run.settings_file.name} or {self._run.best_file.name} has changed."
                )
                return


class Recommendation(NamedTuple):
    """One entry of a list. The title is empty where the item has none."""

    item: str
    title: str
    score: float


def look_up(tokens: Sequence[str], index: dict[str, int], kind: str, advice: str = "") -> list[int]:
    if isinstance(tokens, str):
        raise InputError(f"Give a list of {kind} ids, not the text {quoted(tokens)}.")
    if unknown := [token for token in dict.fromkeys(tokens) if str(token) not in index]:
        raise InputError(f"This run does not know the {kind} {some(map(quoted, unknown))}.{advice}")
    return [index[str(token)] for token in tokens]


class ListingRun(OpenedRun):
    """An opened run that recommends items to users."""

    _trained: Dataset

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        super().__init__(run, device, progress)
        self._require_clients()
        self._served = self._trained  # The served data may gain new items.

    @cached_property
    def _user_index(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._served.user_tokens) if index}

    @cached_property
    def _item_index(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._served.item_tokens) if index}

    def _left_out(self, only_new: bool, domain: str | None) -> Tensor | None:
        """A mask of the items that may not be listed."""
        if only_new and self._served is self._trained:
            raise InputError("Listing only new items needs a file of them. See --new-items.")
        if domain is not None and self._served is not self._trained:
            raise InputError("New items have no domain, so --domain does not go with --new-items.")
        if domain is not None:
            index = find_domain(self._served, domain)
            return torch.as_tensor(~self._served.domain_items[index], device=self._device)
        return torch.arange(self._served.n_items, device=self._device) < self._trained.n_items if only_new else None

    def _lists(self, scores: Tensor, k: int, left_out: Tensor | None) -> list[list[Recommendation]]:
        """The best k of each row of scores (B, items). Items at -inf are never listed."""
        if k < 1:
            raise InputError(f"k is {k}: should be at least 1.")
        if left_out is not None:
            scores.masked_fill_(left_out, -torch.inf)
        with machine.SERVING:
            values, best = best_items(scores, min(k, scores.shape[1]))
        tokens, titles = self._served.item_tokens, self._served.titles
        return [
            [Recommendation(tokens[item], titles[item], score) for item, score in zip(*row, strict=True) if item]
            for row in zip(best.tolist(), values.tolist(), strict=True)
        ]

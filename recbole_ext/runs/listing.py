"""What the runs that recommend items share: ids, rules and the best k of a row of scores."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.domains import find_domain
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.ops.scores import best_items
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.opened import OpenedRun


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

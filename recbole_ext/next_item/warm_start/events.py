"""What a new run's events have to do with an earlier run's: which it takes over, and which the weights have seen."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import safetensors

from recbole_ext.data.append_events import places_in
from recbole_ext.data.dataset import ITEM_TABLE, Dataset, Split
from recbole_ext.data.pairs import training_events
from recbole_ext.next_item.task import INITIAL, written_weights
from recbole_ext.next_item.warm_start.settings import KEY, open_earlier
from recbole_ext.runs.folder import Run, read_record, reading

SEEN = ":seen"  # Beside initial weights: (events) whether they were trained on the event, in any earlier run.
_OTHER_TIMES = ("randomise_times", "time_scale")
_OTHER_EVENTS = (*_OTHER_TIMES, "unrelated_domain", "single_domain", "holdout_items")


class EarlierRun:
    def __init__(self, settings: Any, run: Run | None = None) -> None:
        """`settings` are the new run's. They name the earlier one, unless that is given."""
        (self.run, self.settings), self._new = (run, run.settings()) if run else open_earlier(settings), settings

    @cached_property
    def data(self) -> Dataset:
        return self.run.data(Dataset)

    def history(self) -> Dataset | None:
        """Its data, if the new run is to keep it. A control's events are not those of a log."""
        if not self._new["warm_start_history"] or any(self.settings[key] for key in _OTHER_EVENTS):
            return None
        if len(self.data.sequence_users) > len(np.unique(self.data.sequence_users)):  # Its histories overlap.
            return None
        table: Any = read_record(path) if self.run.has(path := self.run.folder / ITEM_TABLE) else None
        return replace(self.data, item_table=table)

    def _inherited(self, part: Split) -> Any:
        """What the weights that it started from had seen."""
        if not self.settings.get(KEY):
            return False
        with reading(path := self.run.folder / INITIAL), safetensors.safe_open(path, "np") as file:
            names = [f"{own.name}/{SEEN}" for own in Split if own <= part]
            return file.get_tensor([name for name in names if name in file.keys()][-1])  # noqa: SIM118

    def seen(self, data: Dataset, with_validation: bool = False) -> dict[Split, np.ndarray]:
        """For each of its models, by the last part that it was trained on: a mask of the events of `data`.

        `with_validation` counts the events on which the epoch and the blend were chosen too.
        """
        real_times = not any(one.get(key) for one in (self._new, self.settings) for key in _OTHER_TIMES)
        places = same_events(data, self.data, real_times and data.seconds is not None and self.data.seconds is not None)
        found = {}
        for part in written_weights(self.run, self.settings):
            own = training_events(self.data.all_for_training(max(part, Split.VALID) if with_validation else part))
            found[part] = (own | self._inherited(part))[places] & (places >= 0)
        return found

    def without_leaks(self, data: Dataset, fit_validation: bool) -> Dataset:
        """A held-out basket is no case if the weights that would score it were trained on any of its events."""
        seen, leaked = self.seen(data), np.zeros(len(data.items), bool)
        tested = seen.get(Split.VALID, seen[Split.TRAIN]) if fit_validation else seen[Split.TRAIN]
        for part, mask in {Split.VALID: seen[Split.TRAIN], Split.TEST: tested}.items():
            baskets = data.basket_of(targets := data.targets(part))
            leaked[targets] = np.isin(baskets, baskets[mask[targets]])
        return data.with_columns(leaked=leaked) if leaked.any() else data


def same_events(data: Dataset, earlier: Dataset, by_time: bool) -> np.ndarray:
    """(events) the index of each event in the `earlier` data, or -1.

    Events are the same if user, item and second are. Those that tie on all three are paired in their order.
    """
    import pandas as pd

    def keys(of: Dataset) -> Any:
        users = places_in(earlier.user_tokens, of.user_tokens)[of.event_users()]
        items = places_in(earlier.item_tokens, of.item_tokens)[of.items]
        seconds = np.floor(of.seconds + 1e-6) if by_time and of.seconds is not None else 0
        table = pd.DataFrame({"user": users, "item": items, "second": seconds})
        return table.assign(occurrence=table.groupby(list(table), sort=False).cumcount())

    return keys(data).merge(keys(earlier).reset_index(), how="left")["index"].fillna(-1).to_numpy(np.int64)

"""The events that a server has taken since its run was trained, as histories and as counts."""

import bisect
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from recbole_ext.arrays import ranges, run_numbers
from recbole_ext.data.baskets import with_distinct_targets
from recbole_ext.data.dataset import BASKETS, SECONDS, Dataset, Split
from recbole_ext.data.replay import LiveReplay, Pairs, Replay
from recbole_ext.data.settings import DAY
from recbole_ext.errors import BadArgument, quoted
from recbole_ext.io import names
from recbole_ext.io.filters import Condition
from recbole_ext.io.ids import IdIndex, refuse_rounded
from recbole_ext.io.values import MISSING_IDS, plain
from recbole_ext.next_item.service.histories import Histories
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.serving.journal import Event
from recbole_ext.serving.lists import Listing, Query

_MOST_PER_USER = 5000  # The latest events of a user that a list reads.
_SAME_TIME, _STEP, _MOST_AHEAD = 2e-6, 1e-5, 300  # Seconds.
_LINES_PER_ORDER = 1.5  # From this mean size of baskets on, a log is of orders.
_PAUSE, _BURST, _LONGEST_PAUSE = 10, 3.0, 2.0  # After counting, ten times as long a pause. The others are seconds.


def _is_nested(token: str) -> bool:
    with suppress(ValueError, RecursionError):
        return token.startswith("{'") or (token[0] in "[{" and json.loads(token) is not None)
    return False


class LiveEvents:
    """A user's own events count at once. So do the trend and the transitions, unless that takes a tenth of the time."""

    def __init__(
        self,
        data: Dataset,
        ids: tuple[IdIndex, IdIndex],
        histories: Histories,
        replay: Replay,
        settings: NextItemSettings,
    ) -> None:
        """`ids` are those of the users and of the items. New items get the free places among the latter."""
        self._data, (self._users, self._items), self._histories, self._settings = data, ids, histories, settings
        self._replay = replay if isinstance(replay, LiveReplay) else None
        self._ends = data.last_times()
        self._column = settings["EVENT_FIELD"] if settings["EVENT_FIELD"] in data.columns else None
        self._codes = {token: code for code, token in enumerate(data.column_tokens.get(self._column or "", ()))}
        plan = data.plan or {}
        self._conditions = [
            Condition(one["column"], one["operator"], tuple(one["values"]))
            for one in plan.get("where", ())
            if names.named([one["column"]], plan.get("columns", {}).get("event") or "event")
        ]
        self._of_orders = len(data.items) >= _LINES_PER_ORDER * (len(data.basket_bounds) - 1)
        self._dated, self._log_end = histories.end > 3650 * DAY, histories.end
        self._stamped = histories.end  # The last time that was given to an event without one.
        self._numbers: dict[str, int] = {}  # Of new users. They follow the run's.
        self._by_user: dict[int, list[tuple[float, int, int, bool]]] = {}  # Time, item, type, and whether it counts.
        self._uncounted: list[tuple[float, int]] = []
        self._changed: set[int] = set()
        self._busy_until = 0.0

    def _check_id(self, token: str, index: IdIndex, kind: str) -> None:
        """A conversion of the file must keep the event."""
        refuse_rounded([token], kind)
        if not token or not token.isprintable() or _is_nested(token):
            raise BadArgument(f"{quoted(token)} cannot be an id: it is blank, is a list, or has a control character.")
        if token.lower() in MISSING_IDS and token not in index:
            advice = "For a guest, send the id of the session." if kind == "user" else ""
            raise BadArgument(f"{quoted(token)} stands for a missing {kind} id.", advice)

    def completed(self, events: Sequence[Event]) -> Iterator[Event]:
        """With plain ids and with times. Events that come without times are one order, or one after another."""
        clock = time.time()
        now = max(clock, self._stamped + _STEP)
        for place, event in enumerate(events):
            user, item, when = plain(event.user), plain(event.item), event.time
            self._check_id(user, self._users, "user")
            self._check_id(item, self._items, "item")
            if when is None:
                when = self._stamped = round(now + (0 if self._of_orders else _STEP * place), 6)
            elif when > (clock + _MOST_AHEAD if self._log_end <= clock else 10 * self._log_end):
                raise BadArgument(f"The time {when:.16g} is in the future. Give epoch seconds, not milliseconds.")
            elif self._dated and when < 365 * DAY:
                raise BadArgument(f"The time {when:.16g} is before 1971. Give epoch seconds.")
            yield event._replace(user=user, item=item, time=when)

    def _number(self, user: str) -> int:
        """0 for a user who has no events."""
        return self._users.find(user) or self._numbers.get(plain(user), 0)

    def add(self, events: Iterable[Event]) -> list[str]:
        """Returns the new items. An event is skipped unless it follows its user's last one in the run."""
        new, targets = [], self._settings["target_events"]
        for user, token, when, kind, _ in events:
            assert when is not None
            if (known := self._users.find(user)) and when <= self._ends[known] + _SAME_TIME:
                continue
            if kind and not all(condition.matches(kind) for condition in self._conditions):
                continue
            if not (item := self._items.find(token)):
                if self._items.used == self._items.size:
                    continue
                self._data.item_tokens[item := self._items.add(token)] = token
                new.append(token)
            number = known or self._numbers.setdefault(user, self._data.n_users + len(self._numbers))
            own = self._by_user.setdefault(number, [])
            end = bisect.bisect_right(own, when, key=lambda event: event[0])
            basket = own[bisect.bisect_left(own, when, key=lambda event: event[0]) : end]
            counts = not (targets and kind and kind not in targets) and not any(x[1] == item and x[3] for x in basket)
            own.insert(end, (when, item, self._codes.get(kind or (targets or [""])[0], 0), counts))
            self._histories.end = max(self._histories.end, when)
            if self._replay:
                self._uncounted += [(when, item)] * counts
                self._changed.add(number)
        return new

    def _with_events(self, number: int, query: Query) -> Query:
        times, items, codes, _ = np.array(self._by_user[number][-_MOST_PER_USER:]).T
        own = {SECONDS: times} | ({self._column: codes} if self._column else {})
        given = query.columns.get(BASKETS, query.columns.get(SECONDS, np.arange(len(query.added))))
        blanks = {key: np.full(len(query.added), np.nan if key == SECONDS else 0) for key in own}
        columns = {key: np.concatenate([values, query.columns.get(key, blanks[key])]) for key, values in own.items()}
        columns[BASKETS] = np.concatenate([run_numbers(times), len(times) + run_numbers(given)])
        seen, added = (np.concatenate([items.astype(np.int64), more]) for more in (query.seen, query.added))
        return replace(query, seen=seen, added=added, columns=columns)

    def continued(self, user: str, query: Query) -> Query:
        """With the user's live events between the known ones and the query's own."""
        return self._with_events(number, query) if (number := self._number(user)) in self._by_user else query

    def _pairs(self, users: np.ndarray) -> Pairs:
        """Of all the live events of these users. Its `events` are the users."""
        queries = [self._with_events(n, Query(Listing(1), n if n < self._data.n_users else 0)) for n in users.tolist()]
        data = self._histories.as_data(queries, frozenset([SECONDS, *filter(None, [self._column])]))
        sizes, parts = (
            np.array([len(query.added) for query in queries]),
            np.full(len(data.items), Split.CONTEXT, np.int8),
        )
        parts[ranges(data.offsets[1:] - sizes, sizes)] = Split.TRAIN
        if self._column and (targets := self._settings["target_events"]):
            parts[~np.isin(data.columns[self._column], [self._codes[name] for name in targets])] = Split.CONTEXT
        events = np.flatnonzero(with_distinct_targets(replace(data, parts=parts)).parts == Split.TRAIN)
        pairs = Pairs.of(data, events, data.columns[SECONDS][events])
        return pairs._replace(events=users[data.sequence_of(pairs.events)])

    def count(self, always: bool = False) -> bool:
        """Moves the counts on, if there are new events and there is time. Returns whether it did."""
        if not (self._replay and self._changed and (always or time.monotonic() >= self._busy_until)):
            return False
        started, users = time.monotonic(), np.array(sorted(self._changed))
        self._replay.add([x[0] for x in self._uncounted], [x[1] for x in self._uncounted], users, self._pairs(users))
        self._replay.trend(self._replay.now)
        self._replay.transitions(self._replay.now)
        self._uncounted, self._changed, ended = [], set(), time.monotonic()
        if not always:
            pause = max(self._busy_until, started - _BURST) + _PAUSE * (ended - started)
            self._busy_until = min(pause, ended + _LONGEST_PAUSE)
        return True

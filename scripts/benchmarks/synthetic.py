"""Generated logs with a known structure, for tests and experiments."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

_DAY = 86_400


def write_log(folder: Path, rows: Iterable[tuple[object, ...]], *extra_columns: str) -> None:
    """Rows of user, item, time and any extra token columns, as the data set `folder`."""
    header = ["user_id:token", "item_id:token", "timestamp:float", *(f"{name}:token" for name in extra_columns)]
    folder.mkdir(parents=True, exist_ok=True)
    lines = ("\t".join(map(str, row)) + "\n" for row in (header, *rows))
    (folder / f"{folder.name}.inter").write_text("".join(lines), encoding="utf-8")


def weekly_habits(users: int, visits: int = 24, items: int = 30, seed: int = 0) -> list[tuple[object, ...]]:
    """Each user has three favourite items, one for each third of the week.

    Visits come at random times. Each opens with the item `open`, which gives a model the time of the visit, and
    goes on a minute later with the favourite. The order of events alone says little about which one that is.
    """
    generator = np.random.default_rng(seed)
    rows: list[tuple[object, ...]] = []
    for user in range(users):
        favourites = generator.choice(items, 3, replace=False)
        for time in 1_700_000_000 + np.cumsum(generator.integers(_DAY // 4, 7 * _DAY + _DAY // 4, visits)):
            rows += [(user, "open", time), (user, favourites[time % (7 * _DAY) * 3 // (7 * _DAY)], time + 60)]
    return rows


def signal_and_noise(users: int, events: int = 30, items: int = 200, seed: int = 0) -> list[tuple[object, ...]]:
    """Rows with a domain. Each event is in `signal` or `noise` by the toss of a coin.

    Noise items are uniform. A signal item is one of three successors of the user's last signal item, so a model must
    look past the noise to find it.
    """
    generator = np.random.default_rng(seed)
    successors = generator.integers(items, size=(items, 3))
    rows: list[tuple[object, ...]] = []
    for user in range(users):
        item = generator.integers(items)
        for time in range(events):
            if generator.random() < 0.5:
                rows.append((user, f"n{generator.integers(items)}", time, "noise"))
            else:
                item = successors[item, generator.integers(3)]
                rows.append((user, f"s{item}", time, "signal"))
    return rows


def planted_groups(
    users: int, groups: int = 4, events: int = 40, items: int = 24, seed: int = 0
) -> list[tuple[object, ...]]:
    """Rows with a click label. Users come group by group, and each group likes its own half of the items.

    A group is shown its own slice of the items three times as often, so that a gate, which reads no labels, has
    something to go by.
    """
    generator = np.random.default_rng(seed)
    likes = generator.permuted(np.tile(np.arange(items) % 2, (groups, 1)), axis=1)
    rows: list[tuple[object, ...]] = []
    for user in range(users):
        group = user * groups // users
        exposure = 1 + 2 * (np.arange(items) * groups // items == group)
        for time, item in enumerate(generator.choice(items, events, p=exposure / exposure.sum())):
            rows.append((user, item, time, int(generator.random() < 0.15 + 0.7 * likes[group, item])))
    return rows

"""Lists of recommendations, and their form as rows."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = {"rank": "INTEGER", "item": "VARCHAR", "score": "DOUBLE", "title": "VARCHAR"}


class Recommendation(NamedTuple):
    """One entry of a list. The title is empty where the item has none."""

    item: str
    title: str
    score: float


class Recommendations(list[Recommendation]):
    """A list, best first. It also says which ids of the history were skipped, and whether it is a fallback."""

    unknown: tuple[str, ...] = ()
    fallback = False


Named = Iterable[tuple[str | None, Recommendations]]


def column_types(with_fallback: bool, name: str = "user") -> dict[str, str]:
    """The columns of `rows`, with their types in a Parquet file."""
    return {name: "VARCHAR"} | _COLUMNS | ({"fallback": "BOOLEAN"} if with_fallback else {})


def rows(lists: Named, with_fallback: bool) -> Iterator[tuple[Any, ...]]:
    for name, entries in lists:
        mark = (entries.fallback,) if with_fallback else ()
        for rank, (item, title, score) in enumerate(entries, 1):
            yield name, rank, item, round(score, 6), title, *mark


def frame(lists: Named, with_fallback: bool, name: str = "user") -> "pd.DataFrame":
    """`attrs["unknown"]` has the ids that were skipped."""
    import pandas as pd

    lists = list(lists)
    table = pd.DataFrame(rows(lists, with_fallback), columns=list(column_types(with_fallback, name)))
    if table.empty:
        table = table.astype({"rank": int, "score": float} | ({"fallback": bool} if with_fallback else {}))
    table.attrs["unknown"] = list(dict.fromkeys(token for _, entries in lists for token in entries.unknown))
    return table

"""From ids as a user gives them to a run's indices, by the rule in `values`."""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from recbole_ext import mapped
from recbole_ext.display import printable
from recbole_ext.errors import BadArgument, NotFound, quoted, some
from recbole_ext.io.values import ROUNDED, ROUNDED_ADVICE, plain

_AT_ONCE = 2**16
Ids = Any  # A collection of ids or a Series. In rules, also a DataFrame or a Path.


class MappedIds(Sequence[str]):
    """The users or the baskets of a large log, as UTF-8 of one width. As a list they might not fit in memory."""

    def __init__(self, texts: np.ndarray, order: np.ndarray | None = None) -> None:
        self.texts = texts
        if order is not None:
            self.order = order

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, place: Any) -> Any:
        return MappedIds(self.texts[place]) if isinstance(place, slice) else self.texts[place].decode()

    def __iter__(self) -> Iterator[str]:
        blocks = (self.texts[start : start + _AT_ONCE].tolist() for start in range(0, len(self), _AT_ONCE))
        return (text.decode() for block in blocks for text in block)

    @cached_property
    def order(self) -> np.ndarray:
        """As `in_name_order` gives it."""
        texts, places = mapped.sorted_rows(self.texts, mapped.arange(len(self)))
        lengths = mapped.each(lambda block: np.fromiter(map(len, MappedIds(block)), np.int32), texts)
        return mapped.sorted_rows(lengths, places)[1]

    def get(self, token: str) -> int | None:
        """The id's place."""
        at = bisect.bisect_left(self.order, _by_name(token), key=lambda place: _by_name(self[place]))
        return int(self.order[at]) if at < len(self) and self[self.order[at]] == token else None


def _by_name(token: str) -> tuple[int, str]:
    return len(token), token


def in_name_order(tokens: Sequence[str]) -> np.ndarray:
    """Their places by length and then alphabetically, so that 9 comes before 10, and the blank first."""
    if isinstance(tokens, MappedIds):
        return tokens.order
    return np.array(sorted(range(len(tokens)), key=lambda place: _by_name(tokens[place])))


def ids_at(tokens: Any, places: np.ndarray) -> Any:
    """Of the same type as the `tokens`."""
    if isinstance(tokens, MappedIds):
        return MappedIds(mapped.take(tokens.texts, places))
    return [tokens[place] for place in places.tolist()]


class IdIndex:
    """The users or the items of a run. Atomic files may have both `12` and `12.0`, so the exact text comes first."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.size = len(tokens)  # With padding.
        self._mapped = tokens if isinstance(tokens, MappedIds) else None
        self._places = {} if self._mapped else {token: place for place, token in enumerate(tokens) if place and token}

    @property
    def used(self) -> int:
        """With padding. The places after these are free for new ids."""
        return len(self._places) + (self.size if self._mapped else 1)

    def add(self, token: str) -> int:
        self._places[token] = place = self.used
        return place

    @cached_property
    def _other_spellings(self) -> dict[str, int]:
        """With control characters spelt out, as tables and CSV files have them."""
        known = zip(self._mapped, range(self.size), strict=True) if self._mapped else self._places.items()
        odd = ((token, place) for token, place in known if token.endswith("0") or not token.isprintable())
        return {other: place for token, place in odd if (other := plain(printable(token))) != token}

    def _exact(self, token: str) -> int | None:
        return self._places.get(token) or (self._mapped.get(token) if self._mapped else None)

    def find(self, token: str) -> int:
        """0 for an unknown id."""
        return self._exact(token) or self._exact(token := plain(token)) or self._other_spellings.get(token, 0)

    def __contains__(self, token: object) -> bool:
        return isinstance(token, str) and self.find(token) > 0


def id_text(token: object) -> str:
    if isinstance(token, float | np.floating) and token.is_integer():
        return str(int(token)) if np.spacing(np.abs(token)) <= 1 else f"{token:.16e}"
    return str(token)


def id_texts(given: Ids, kind: str) -> list[str]:
    if isinstance(given, str):
        raise BadArgument(f"Give a list of {kind} ids, not the text {quoted(given)}.")
    if getattr(given, "ndim", 1) > 1:
        raise BadArgument(f"Give one column of {kind} ids, not a whole table.")
    if not isinstance(given, Iterable) or not getattr(given, "ndim", 1):
        raise BadArgument(f"Give a list of {kind} ids, not {quoted(given)}.")
    tokens = [token.item() if hasattr(token, "detach") else token for token in given]  # A tensor yields tensors.
    if any(isinstance(token, bool | np.bool_) for token in tokens):
        raise BadArgument(f"Give {kind} ids, not a mask of True and False. Select the ids with it, as in ids[mask].")
    return list(map(id_text, tokens))


def refuse_rounded(unknown: Iterable[str], kind: str) -> None:
    """An unknown id may be skipped, but not one that has lost its last digits."""
    if rounded := next((token for token in unknown if re.fullmatch(ROUNDED, token)), None):
        raise BadArgument(f"The {kind} id {quoted(rounded)} is a rounded number.", ROUNDED_ADVICE, ids=[rounded])


def look_up(tokens: Ids, index: IdIndex, kind: str, advice: str = "", skip: bool = False) -> list[int]:
    """With `skip`, an unknown id gets 0."""
    texts = id_texts(tokens, kind)
    places = list(map(index.find, texts))
    if unknown := list(dict.fromkeys(token for token, place in zip(texts, places, strict=True) if not place)):
        refuse_rounded(unknown, kind)
        if not skip:
            raise NotFound(f"This run does not know the {kind} {some(map(quoted, unknown))}.{advice}", ids=unknown)
    return places

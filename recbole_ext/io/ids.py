"""From ids as a user gives them to a run's indices."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from recbole_ext.errors import BadArgument, NotFound, quoted, some

Ids = Any  # A collection of ids or a Series. In rules, also a DataFrame or a Path.
_WHOLE = re.compile(r"(-?[0-9]+)(?:\.0+)?")


class IdIndex:
    """The users or the items of a run.

    pandas stores whole ids as floats as soon as one is missing, so `12.0` finds `12`, and the reverse, unless the run
    has both.
    """

    def __init__(self, tokens: Sequence[str]) -> None:
        self.size = len(tokens)  # With padding.
        self._places = {token: place for place, token in enumerate(tokens) if place}

    def find(self, token: str) -> int:
        """0 for an unknown id."""
        if place := self._places.get(token):
            return place
        if whole := _WHOLE.fullmatch(token):
            return self._places.get(whole[1]) or self._places.get(f"{whole[1]}.0", 0)
        return 0

    def __contains__(self, token: object) -> bool:
        return isinstance(token, str) and self.find(token) > 0


def id_text(token: object) -> str:
    return str(int(token)) if isinstance(token, float | np.floating) and token.is_integer() else str(token)


def id_texts(given: Ids, kind: str) -> list[str]:
    if isinstance(given, str):
        raise BadArgument(f"Give a list of {kind} ids, not the text {quoted(given)}.")
    if getattr(given, "ndim", 1) > 1:
        raise BadArgument(f"Give one column of {kind} ids, not a whole table.")
    if not isinstance(given, Iterable):
        raise BadArgument(f"Give a list of {kind} ids, not {quoted(given)}.")
    return list(map(id_text, given))


def look_up(tokens: Ids, index: IdIndex, kind: str, advice: str = "", skip: bool = False) -> list[int]:
    """With `skip`, an unknown id gets 0."""
    texts = id_texts(tokens, kind)
    places = list(map(index.find, texts))
    if not skip and not all(places):
        unknown = [token for token in dict.fromkeys(texts) if token not in index]
        raise NotFound(f"This run does not know the {kind} {some(map(quoted, unknown))}.{advice}", ids=unknown)
    return places

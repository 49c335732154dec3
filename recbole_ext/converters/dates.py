"""Parses calendar dates. The order of day and month is inferred from the whole column, and is never guessed."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from recbole_ext.errors import InputError, quoted

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {word: n for n, name in enumerate(_MONTHS.split(), 1) for word in (name, name[:3])} | {"sept": 9}
_FILLER = re.compile(r"\b((mon|tue|wed|thu|fri|sat|sun)[a-z]*|of|at)\b|(?<=\d)(st|nd|rd|th)\b|[年月日]")
_ORDERS = {"dayfirst": "dmy", "monthfirst": "mdy", "yearfirst": "ymd"}
ORDER_NAMES = tuple(_ORDERS)
_EPOCH = date(1970, 1, 1)


def _interpretations(text: str) -> dict[str, int]:
    """Days since 1970 for each order of day, month and year that makes `text` a date."""
    plain = _FILLER.sub(" ", unicodedata.normalize("NFKC", text)).strip(" ,.")
    match = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", plain) or re.fullmatch(r"(\w+)[-/., ]+(\w+)[-/., ]+(\w+)\.?", plain)
    if not match:
        return {}
    options = {}
    for order in _ORDERS.values():
        day, month, year = (match[order.index(letter) + 1] for letter in "dmy")
        if len(year) not in (2, 4) or len(day) > 2:
            continue
        with suppress(ValueError, OverflowError):
            century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
            parsed = date(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
            options[order] = (parsed - _EPOCH).days
    return options


def parse_dates(texts: Iterable[str], order_name: str | None) -> dict[str, int]:
    """Days since 1970 for those lower-case texts that are dates. `order_name` is one of ORDER_NAMES, or None."""
    days, undecided = {}, {}
    for text in texts:
        options = _interpretations(text)
        if options and re.search(r"[a-z]{3}|^\D*\d{4}", _FILLER.sub(" ", text)):  # A month's name, or a year first.
            days[text] = options.get(_ORDERS.get(order_name or "", ""), next(iter(options.values())))
        elif options:
            undecided[text] = options
    consistent = [order for order in _ORDERS.values() if all(order in options for options in undecided.values())]
    orders = [_ORDERS[order_name]] if order_name else consistent
    advice = "Say which with --time-format dayfirst, monthfirst or yearfirst, or give a pattern such as %d/%m/%Y."
    if not orders:
        examples = {tuple(options): text for text, options in undecided.items() if len(options) == 1} or undecided
        pair = " and ".join(map(quoted, list(examples.values())[:2]))
        raise InputError(f"The dates {pair} differ in their order of day and month. {advice}")
    for text, options in undecided.items():
        meanings = {options[order] for order in orders if order in options}
        if len(meanings) > 1:
            raise InputError(f"The date {quoted(text)} is ambiguous, and no other row settles its order. {advice}")
        if meanings:
            days[text] = meanings.pop()
    return days

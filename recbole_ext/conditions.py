"""The conditions of `--where`, such as `event=view,cart`, `country!=NA` and `price>0`."""

import csv
import operator
import re
from dataclasses import dataclass

from recbole_ext.errors import InputError, quoted

# `converters/where.py` builds the same tests in SQL from these patterns.
BLANKS = " \t\n\xa0"
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
DECIMAL_COMMA = r"-?[0-9]+,[0-9][0-9]?"  # A comma before three digits may separate thousands.
DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
WHOLE_FLOAT = r"(-?[0-9]+)\.0+"
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def plain(cell: object) -> str:
    """A cell as `=` compares it: `1.0` equals `1`, but `007` does not equal `7`. A missing cell is empty."""
    text = "" if cell is None else str(cell).strip(BLANKS)
    return whole[1] if (whole := re.fullmatch(WHOLE_FLOAT, text)) else text


@dataclass(frozen=True)
class Condition:
    """A test of one column. `=` and `!=` take several values. The other operators take one number or one date."""

    column: str
    operator: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{','.join(self.values)}"

    @property
    def compares_dates(self) -> bool:
        return self.operator in _COMPARISONS and bool(re.fullmatch(DATE, self.values[0]))

    def can_compare(self, text: str) -> bool:
        """Whether a `plain` cell is a number, or starts with a date, as the condition needs."""
        if self.operator not in _COMPARISONS:
            return True
        return bool(re.match(DATE, text) if self.compares_dates else re.fullmatch(f"{NUMBER}|{DECIMAL_COMMA}", text))

    def matches(self, cell: object) -> bool:
        """A cell that is not a number, or does not start with a date, fails a comparison with one."""
        text = plain(cell)
        if self.operator not in _COMPARISONS:
            return (text in self.values) == (self.operator == "=")
        if not self.can_compare(text):
            return False
        compare, value = _COMPARISONS[self.operator], self.values[0]
        if self.compares_dates:
            return compare(text[: len(value)], value)
        return compare(float(text.replace(",", ".")), float(value))


def parse_condition(text: str) -> Condition:
    """Values are separated by commas. A value that holds a comma goes in double quotes, as in CSV."""
    match = re.fullmatch(r"\s*([^=<>\s][^=<>]*?)\s*(!=|<=|>=|==|=|<|>)\s*([^\r\n]*)", text)
    if not match or not text.replace("\t", "").replace("\xa0", "").isprintable():
        raise InputError(f"--where {quoted(text)} is not a condition such as 'event=view,cart', 'id!=NA' or 'price>0'.")
    column, sign, rest = match[1], match[2].replace("==", "="), match[3]
    values = tuple(map(plain, next(csv.reader([rest], skipinitialspace=True)))) or ("",)
    if sign in _COMPARISONS and (len(values) > 1 or not re.fullmatch(f"{NUMBER}|{DATE}", values[0])):
        raise InputError(f"--where {quoted(text)}: {sign} needs one number, or one date such as 2024-01-31.")
    return Condition(column, sign, values)

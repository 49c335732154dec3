"""The conditions of `--where` in SQL. Each test agrees with `Condition.matches`."""

from recbole_ext.conditions import BLANKS, DATE, NUMBER, WHOLE_FLOAT, Condition
from recbole_ext.converters.workspace import literal


def _plain(cell: str) -> str:
    text = f"trim(coalesce({cell}, ''), {literal(BLANKS)})"
    return rf"regexp_replace({text}, '^{WHOLE_FLOAT}$', '\1')"


def _comparable(condition: Condition, cell: str) -> str:
    """SQL for the cell's date or number, which is NULL if it has none."""
    text = f"trim({cell}, {literal(BLANKS)})"
    if condition.compares_dates:
        return f"nullif(regexp_extract({text}, '^{DATE}'), '')"
    return f"if(regexp_full_match({text}, '{NUMBER}'), TRY_CAST({text} AS DOUBLE), NULL)"


def sql_test(condition: Condition, cell: str) -> tuple[str, object]:
    """A test of the text column `cell` that is never NULL, and the value of its one parameter."""
    if condition.operator in ("=", "!="):
        return f"(list_contains(?, {_plain(cell)}) = {condition.operator == '='})", list(condition.values)
    value = condition.values[0] if condition.compares_dates else float(condition.values[0])
    return f"coalesce({_comparable(condition, cell)} {condition.operator} ?, false)", value

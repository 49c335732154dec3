"""The conditions of `--where` in SQL. Each test agrees with `Condition.matches`."""

from collections.abc import Mapping

from recbole_ext.conditions import BLANKS, DATE, DECIMAL_COMMA, NUMBER, WHOLE_FLOAT, Condition
from recbole_ext.converters.workspace import Workspace, literal
from recbole_ext.errors import quoted, some


def _plain(cell: str) -> str:
    text = f"trim(coalesce({cell}, ''), {literal(BLANKS)})"
    return rf"regexp_replace({text}, '^{WHOLE_FLOAT}$', '\1')"


def sql_number(text: str) -> str:
    """SQL for the number that `text` spells in digits, or NULL."""
    number = f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)"
    return f"if(regexp_full_match({text}, '{NUMBER}|{DECIMAL_COMMA}'), {number}, NULL)"


def _comparable(condition: Condition, cell: str) -> str:
    """SQL for the cell's date or number, which is NULL if it has none."""
    text = f"trim({cell}, {literal(BLANKS)})"
    if condition.compares_dates:
        return f"nullif(regexp_extract({text}, '^{DATE}'), '')"
    return sql_number(text)


def sql_test(condition: Condition, cell: str) -> tuple[str, object]:
    """A test of the text column `cell` that is never NULL, and the value of its one parameter."""
    if condition.operator in ("=", "!="):
        return f"(list_contains(?, {_plain(cell)}) = {condition.operator == '='})", list(condition.values)
    value = condition.values[0] if condition.compares_dates else float(condition.values[0])
    return f"coalesce({_comparable(condition, cell)} {condition.operator} ?, false)", value


def _warn_of_spellings(condition: Condition, cell: str, table: str, space: Workspace) -> None:
    start = f"--where {quoted(str(condition))}:"
    distinct = f"SELECT {_plain(cell)} AS value FROM (SELECT {cell} FROM {table} GROUP BY 1)"
    alike = f"FROM ({distinct}) WHERE list_contains(?, lower(value)) OR list_contains(?, value) ORDER BY 1"
    found = [value for (value,) in space.rows(alike, [v.lower() for v in condition.values], list(condition.values))]
    if absent := [quoted(value) for value in condition.values if value and value not in found]:
        common = space.rows(f"SELECT {cell} FROM {table} GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 5")
        examples = some(quoted(value or "") for (value,) in common)
        space.progress.warn(f"{start} no row has {some(absent)}. The most common values are {examples}.")
    elif others := [quoted(value) for value in found if value not in condition.values]:
        space.progress.warn(f"{start} some rows have {some(others)}, which is another value. Letter case counts.")


def warn_of_idle_conditions(conditions: Mapping[str, Condition], table: str, space: Workspace) -> None:
    """Warn of values that no row has, and of cells that cannot be compared. The keys are columns of `table`."""
    for cell, condition in conditions.items():
        if condition.operator in ("=", "!="):
            _warn_of_spellings(condition, cell, table, space)
            continue
        start = f"--where {quoted(str(condition))}:"
        odd = f"{_comparable(condition, cell)} IS NULL AND trim({cell}) <> ''"
        count, example = space.row(f"SELECT count(*), min({cell}) FROM {table} WHERE {odd}")
        if count:
            kind = "a date such as 2024-01-31" if condition.compares_dates else "a number such as 1234.5"
            space.progress.warn(f"{start} {quoted(example)} is not {kind}. Such rows ({count:,}) are dropped.")

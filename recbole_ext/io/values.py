"""How a cell is read as an id, a number, a date or a list. Conversions, rules and requests all go by this.

An id is text, so `007` is not `7`. But pandas stores whole ids as floats as soon as one is missing, so `12.0` is `12`.
The spelling of numbers and dates is decided for a whole column, and is never guessed.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from recbole_ext.errors import Ambiguous, quoted
from recbole_ext.io.database import literal
from recbole_ext.io.workspace import Workspace

BLANKS = " \t\n\xa0"
_SHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
MISSING = ("na", "n/a", "nan", "null", "none", "-", r"\n", "<na>", *_SHEET_ERRORS)  # Lower case. \N is SQL's NULL.
MISSING_IDS = (*MISSING, "guest", "anonymous", "unknown", "undefined", "(not set)")
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
ROUNDED = r"[0-9](?:[.,][0-9]+)?[eE]\+[0-9][0-9]+|(?:9|[1-9][0-9])[0-9]{15}\.0+"  # Past what a float holds exactly.
ROUNDED_ADVICE = "Its last digits are lost. Export or read that column again as text."
_WHOLE_FLOAT = r"(-?[0-9]+)\.0+"
_CURRENCY = re.compile(r"^(?:US|R|C|A)?¤\s*|\s*¤$")
_CURRENCY_CODES = re.compile(r"(?<![a-z])(?:usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|pln|brl|kr|zł)(?![a-z])", re.I)
_BY_MARK = {  # By the decimal mark: the whole part, which may be grouped, and the fraction.
    mark: re.compile(rf"(\d*|[1-9]\d?\d?(?:[{group}]\d\d\d?)*[{group}]\d\d\d)(?:[{mark}](\d+(?:[eE][-+]?\d+)?))?", re.A)
    for mark, group in {".": ", '\N{RIGHT SINGLE QUOTATION MARK}", ",": ". '"}.items()
}
_TIME_OF_DAY = r"(?:[ _,:]+|t)\d\d?:\d\d.*$"
_EPOCH = r"([6-9][0-9]{8}|[1-3][0-9]{9})(?:[0-9]{3}){0,3}(?:\.[0-9]*)?"  # The seconds of 1989 to 2096, in any unit.
_PRINTED_VALUE = re.compile(r"""'([^']*)'|"([^"]*)"|([-\d.]+)""")  # pandas saves a list as ['a', 'b'] or [1 2].


def plain(cell: object) -> str:
    """A cell as an id. A missing cell is empty."""
    text = "" if cell is None else str(cell).strip(BLANKS)
    whole = text.endswith("0") and re.fullmatch(_WHOLE_FLOAT, text)
    return whole[1] if whole and not re.fullmatch(ROUNDED, text) else text


def sql_plain(text: str) -> str:
    """`plain` for text that is already trimmed."""
    is_whole = f"'.0' IN {text} AND NOT regexp_full_match({text}, '{ROUNDED}')"
    return rf"if({is_whole}, regexp_replace({text}, '^{_WHOLE_FLOAT}$', '\1'), {text})"


def sql_token(text: str) -> str:
    """On one line, and spelt alike whether the file had types or only text."""
    line = rf"regexp_replace(regexp_replace(nfc_normalize({text}), '[\s\x00]+', ' ', 'g'), '^({DATE}) 00:00:00$', '\1')"
    return f"if(lower({text}) IN ('true', 'false'), lower({text}), {sql_plain(line)})"


def sql_among(text: str, words: Iterable[str]) -> str:
    """In any letter case. A cell that is longer than all words is not looked at."""
    words = [word.lower() for word in words]
    longest = max((len(form.encode()) for word in words for form in (word, word.upper())), default=0)
    among = f"list_contains([{', '.join(map(literal, words))}]::VARCHAR[], lower({text}))"
    return f"if(strlen({text}) > {longest}, false, {among})"


def sql_number(text: str) -> str:
    """NULL unless `text` is a NUMBER."""
    return f"if(regexp_full_match({text}, '{NUMBER}'), TRY_CAST({text} AS DOUBLE), NULL)"


def _readings(text: str) -> dict[str, str]:
    """The NUMBER that the text is, by each decimal mark under which it is one."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text = _CURRENCY_CODES.sub("¤", "".join("¤" if unicodedata.category(c) == "Sc" else c for c in text))
    signed = re.fullmatch(r"(\()?([-+]?)(.*?)(?(1)\))", _CURRENCY.sub("", text), re.S)
    digits = _CURRENCY.sub("", signed[3]) if signed else ""
    sign = "-" if signed and (signed[1] or signed[2] == "-") else ""
    found = {mark: pattern.fullmatch(digits) for mark, pattern in _BY_MARK.items() if digits}
    return {mark: sign + re.sub(r"\D", "", m[1]) + (f".{m[2]}" if m[2] else "") for mark, m in found.items() if m}


def is_number(text: str) -> bool:
    return bool(_readings(text))


def as_numbers(cells: Iterable[str], column: str) -> dict[str, str]:
    """Each cell that is a number, such as `$1,250.75` or `2,5`, as a NUMBER.

    `1,250` and `1.250` go by the decimal mark of the other cells. Without any, a point is a decimal point.
    """
    readings = {cell: found for cell in cells if (found := _readings(cell))}
    marks = {mark for found in readings.values() if len(found) == 1 for mark in found}
    doubtful = [cell for cell, found in readings.items() if len(set(found.values())) > 1]
    if len(marks) != 1 and (example := next((cell for cell in doubtful if marks or "," in cell), None)):
        raise Ambiguous(
            f"In the column {quoted(column)}, {quoted(example)} could be {' or '.join(readings[example].values())}, "
            "and no other cell settles it.",
            "Save the column without thousands separators.",
            column=column,
        )
    mark = "," if marks == {","} else "."
    return {cell: found.get(mark) or next(iter(found.values())) for cell, found in readings.items()}


def _day_of(cell: str) -> str:
    if epoch := re.fullmatch(_EPOCH, cell):
        return f"{datetime.fromtimestamp(int(epoch[1]), UTC):%Y-%m-%d}"
    return cell[:10] if re.match(DATE, cell) else re.sub(_TIME_OF_DAY, "", cell.lower())


def as_dates(cells: Iterable[str], order: str | None) -> dict[str, str]:
    """Each cell that has a date, as a DATE. It is the day as written, in whatever zone. `order` is a time format."""
    days = {cell: _day_of(cell) for cell in cells}
    found = {day: day for day in days.values() if re.fullmatch(DATE, day)}
    if others := {day for day in days.values() if day not in found and re.search(r"\d", day)}:
        from recbole_ext.io.times import day_text, parse_dates  # Imports DuckDB and pandas.

        found |= {text: day_text(day) for text, day in parse_dates(sorted(others), None, order)[0].items()}
    return {cell: found[day] for cell, day in days.items() if day in found}


def replace_cells(space: Workspace, table: str, cell: str, spellings: Mapping[str, str]) -> None:
    if changed := {old: new for old, new in spellings.items() if old != new}:
        pairs = "(SELECT unnest(?::VARCHAR[]) AS old_text, unnest(?::VARCHAR[]) AS new_text)"
        space.rows(
            f"UPDATE {table} SET {cell} = new_text FROM {pairs} WHERE {cell} = old_text",
            *zip(*changed.items(), strict=True),
        )


def column_numbers(space: Workspace, table: str, cell: str, column: str) -> dict[str, str]:
    """`as_numbers` for a column of trimmed text. Only the cells that are in doubt leave the database."""
    distinct = f"SELECT DISTINCT {cell} FROM {table} WHERE"
    odd = space.rows(rf"{distinct} TRY_CAST({cell} AS DOUBLE) IS NULL AND regexp_matches({cell}, '\pN')")
    grouped = rf"regexp_full_match({cell}, '[-+]?[1-9]\d?\d?\.\d\d\d')"
    if odd:
        odd += space.rows(f"{distinct} {grouped}")
        odd += space.rows(f"{distinct} '.' IN {cell} AND NOT {grouped} AND {sql_number(cell)} NOTNULL LIMIT 1")
    return as_numbers((text for (text,) in odd), column)


def respell_dates(space: Workspace, table: str, cell: str, order: str | None) -> None:
    """`as_dates` for a column of trimmed text, in place."""
    day = f"make_timestamp(regexp_extract({cell}, '{_EPOCH}', 1)::BIGINT * 1000000)::DATE::VARCHAR"
    space.rows(f"UPDATE {table} SET {cell} = {day} WHERE regexp_full_match({cell}, '{_EPOCH}')")
    other = f"WHERE NOT regexp_matches({cell}, '^{DATE}')"
    space.rows(f"UPDATE {table} SET {cell} = regexp_replace({cell}, '(?i){_TIME_OF_DAY}', '') {other}")
    days = space.rows(f"SELECT DISTINCT {cell} FROM {table} {other} LIMIT 300000")
    replace_cells(space, table, cell, as_dates((text for (text,) in days), order))


def as_list(cell: str | None, marks: str = "|,;") -> list[object]:
    if cell and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return list(json.loads(cell))
        if not _PRINTED_VALUE.sub("", cell).strip("[], \n"):
            return ["".join(groups) for groups in _PRINTED_VALUE.findall(cell)]
    return list(re.split(f"[{marks}]", cell or ""))


def list_marks(cells: Collection[str]) -> str:
    """What separates several values in these distinct cells: a bar, and a comma or semicolon if the parts recur."""
    marks = "|"
    for mark in ",;":
        if split := [cell for cell in cells if mark in cell and not is_number(cell)]:
            counts = Counter(part for cell in cells for part in {x.strip() for x in cell.split(mark)})
            marks += mark * any(counts[part.strip()] > 1 for cell in split for part in cell.split(mark))
    return marks


def fill_down(space: Workspace, table: str, cells: Iterable[str], keys: str) -> None:
    """Exports of shops give an order's or a product's columns in its first row alone. This fills the other rows.

    The rows with equal `keys` are a group. A column is filled only if it is blank in all rows but the groups' first.
    """
    if not (cells := [c for c in cells if space.row(f"SELECT count({c}) BETWEEN 1 AND count(*) - 1 FROM {table}")[0]]):
        return
    rows = f"SELECT rowid AS later, min(rowid) OVER (PARTITION BY {keys}) AS head FROM {table}"
    space.rows(f"CREATE OR REPLACE TABLE continued AS FROM ({rows}) WHERE later > head")
    for cell in cells:
        if not space.rows(f"SELECT 1 FROM {table} t, continued WHERE t.rowid = later AND {cell} NOTNULL LIMIT 1"):
            heads = f"(SELECT later, {cell} AS filled FROM {table} t, continued WHERE t.rowid = head)"
            space.rows(f"UPDATE {table} SET {cell} = filled FROM {heads} WHERE rowid = later")


def sql_untrimmed(cell: str) -> str:
    """Whether `sql_trimmed` may change the cell. Trimming is slow, and few cells need it."""
    ends = " OR ".join(f"suffix({cell}, chr({code}))" for code in (32, 160, 9))
    return f"({cell} < '!' OR prefix({cell}, chr(160)) OR {ends})"


def sql_trimmed(cell: str) -> str:
    """NULL for a blank."""
    return f"nullif(if({sql_untrimmed(cell)}, trim({cell}, {literal(BLANKS)}), {cell}), '')"

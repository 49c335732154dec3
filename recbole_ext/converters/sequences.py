"""Files with a user, and then that user's items in order, on each line."""

import re
from collections import Counter
from collections.abc import Sequence

from recbole_ext.converters import names
from recbole_ext.converters.table_base import File, malformed, reader_options, select_cells, sql_path
from recbole_ext.converters.workspace import Workspace
from recbole_ext.data.lines import HEADER_WITHIN
from recbole_ext.errors import quoted

_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
_DATA = re.compile(r"(?:\d|[^\s,;|]++[\s,;|]++\d++[\s,;|]++\d)[\d\s,;|]*+")  # Numbers, or any user and then several.
_SAMPLE = 1000  # Lines.
_NOT_IN_IDS = re.compile(r'["\[\]\x00\x1e\x1f]')


def _separator(texts: Sequence[str]) -> str:
    """The first separator that occurs in most of the texts that have any."""
    split = [text for text in texts if any(separator in text for separator in _SEPARATORS)]
    return next((s for s in _SEPARATORS if 2 * sum(s in text for text in split) > len(split)), " ")


def looks_like_sequences(top: Sequence[str]) -> bool:
    """Whether the lines are lists of plain ids whose lengths vary too much for a table."""
    lines = [line.strip(" ") for line in top[:_SAMPLE] if line.strip()]
    separator = _separator(lines)
    rows = [line.split(None if separator == " " else separator) for line in lines]
    lengths = Counter(len(row) for row in rows if all(re.fullmatch(r" *[\w-]*\d[\w-]* *", cell) for cell in row))
    plain = lengths.total()
    return len(lengths) >= 3 and plain >= 0.75 * len(rows) and 2 * max(lengths.values()) <= plain


def _title_lines(top: Sequence[str]) -> int:
    """How many lines come before the data: a header that names the user, or words above lines of numbers."""
    for number, line in enumerate(top[:HEADER_WITHIN], 1):
        if _DATA.fullmatch(line.strip()):
            break
        if names.matches(re.split(r"[\t,;|]", line)[:1] + line.split()[:1], "user"):
            return number
    numbers = [n for n, line in enumerate(top, 1) if _DATA.fullmatch(line.strip())]
    words = [n for n, line in enumerate(top, 1) if line.strip(" \t,;|") and n not in numbers]
    return words[-1] if words and numbers and words[-1] < numbers[0] and len(words) <= len(numbers) else 0


class Sequences:
    """A table with the columns `user` and `item`, and one row for each item of each line."""

    def __init__(self, file: File, top: list[str], space: Workspace) -> None:
        self.path, self._file, self._space, self._copy = file.path, file, space, space.new_path()
        self.columns = ["user", "item"]
        self._skip = _title_lines(top[:_SAMPLE])
        if self._skip:
            title = quoted(top[self._skip - 1])
            space.progress.warn(f"{self.path}: everything up to line {self._skip}, {title}, is skipped as a header.")
        lines = [line.strip() for line in top[self._skip : _SAMPLE] if line.strip()]
        self._after_user = _separator(lines)
        if all(re.match(r"\d+ +\d", line) for line in lines):  # As in `1 10,11,12`.
            self._after_user = " "
        self._between = _separator([self._user_and_rest(line)[1].strip() for line in lines])
        space.note_once(f"Each line is read as a user and then items, separated by {_SEPARATORS[self._between]}.")

    def _user_and_rest(self, line: str) -> tuple[str, str]:
        user, *rest = line.split(None if self._after_user == " " else self._after_user, 1)
        return user.strip(), "".join(rest)

    def _problem(self, line: str, user: str, rest: str) -> str | None:
        if found := _NOT_IN_IDS.search(line):
            return f"ids are written without quotes or brackets, and this line has {quoted(found[0])}"
        mixed = self._between == " " and re.search("[,;|]", rest)
        if mixed or (not rest and _separator([user]) in user):
            return f"{quoted(line)} does not have the separators of the other lines"
        return None

    def _write_copy(self, skip_bad_rows: bool) -> int:
        bad, separator = 0, None if self._between == " " else self._between
        with self._copy.open("w", encoding="utf-8", newline="\n") as copy:
            for first, lines in self._file.blocks(self._space):
                for number, line in enumerate(lines, first):
                    if number <= self._skip or not (line := line.rstrip().rstrip(" \t,;|")):
                        continue
                    user, rest = self._user_and_rest(line)
                    if not (problem := self._problem(line, user, rest)):
                        items = "\x1e".join(filter(None, map(str.strip, rest.split(separator))))
                        copy.write(f"{number}\x1f{user}\x1f{items}\n")
                    elif skip_bad_rows:
                        bad += 1
                    else:
                        raise malformed(f"{self.path}, line {number}", problem)
        return bad

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool) -> int:
        bad = self._write_copy(skip_bad_rows)
        lines = f"""read_csv({sql_path(self._copy)}, auto_detect=false, header=false, delim=chr(31), quote='',
            escape='', columns={{line: 'BIGINT', c0: 'VARCHAR', items: 'VARCHAR'}}, {reader_options()})"""
        repeated = "count(*) > 1 AND bool_or(chr(30) IN items)"
        if found := self._space.rows(f"SELECT c0 FROM {lines} GROUP BY 1 HAVING {repeated} ORDER BY min(line) LIMIT 1"):
            self._space.progress.warn(
                f"{self.path}: users such as {quoted(found[0][0])} have several lines, which are joined in order. "
                "If each line is one event with several columns, use `recx convert table`."
            )
        self._space.rows(
            f"""INSERT INTO {into} SELECT {select_cells(indices, "c{}".format)}
                FROM (SELECT c0, unnest(string_split(coalesce(items, ''), chr(30))) AS c1 FROM {lines})"""
        )
        return bad

    def location(self, row: int) -> str:
        with self._copy.open("rb") as copy:
            for line in copy:
                if (row := row - line.count(0x1E) - 1) < 0:
                    return f"{self.path}, line {int(line.partition(bytes([0x1F]))[0])}"
        return str(self.path)

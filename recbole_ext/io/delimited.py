"""Text files: CSV, TSV and other delimited tables, and files with a user and that user's items on each line."""

import csv
import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import duckdb

from recbole_ext.display import INERT
from recbole_ext.errors import BadFile, BadRow, InputError, quoted
from recbole_ext.io import names
from recbole_ext.io.database import literal
from recbole_ext.io.lines import HEADER_WITHIN
from recbole_ext.io.table_base import (
    LINE_BYTES,
    MAX_COLUMNS,
    File,
    HeaderScore,
    check_width,
    malformed,
    reader_options,
    select_cells,
    sql_path,
)
from recbole_ext.io.workspace import Workspace

_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
_DATA = re.compile(r"(?:\d|[^\s,;|]++[\s,;|]++\d++[\s,;|]++\d)[\d\s,;|]*+")  # Numbers, or any user and then several.
_SAMPLE = 1000  # Lines.
_NOT_IN_IDS = re.compile(r'["\[\]\x00\x1e\x1f]')
_DELIMITERS = ("\t", ",", ";", "|", "::", " ")
_TERMINATORS = ";|"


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

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        bad = self._write_copy(skip_bad_rows)
        lines = f"""read_csv({sql_path(self._copy)}, auto_detect=false, header=false, delim=chr(31), quote='',
            escape='', columns={{line: 'BIGINT', c0: 'VARCHAR', items: 'VARCHAR'}}, {reader_options()})"""
        repeated = "count(*) > 1 AND bool_or(chr(30) IN items)"
        if found := self._space.rows(f"SELECT c0 FROM {lines} GROUP BY 1 HAVING {repeated} ORDER BY min(line) LIMIT 1"):
            text = f"{self.path}: users such as {quoted(found[0][0])} have several lines"
            lengths = f"SELECT count(DISTINCT len(string_split(items, chr(30)))) = 1 AND count(*) > 2 FROM {lines}"
            if self._space.row(lengths)[0]:
                raise BadFile(f"{text}, and all lines have one length, as a table's do.", "Use `recx convert table`.")
            self._space.progress.warn(f"{text}, which are joined in order.")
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


def _split(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        return line.split(separator)
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _terminator(lines: list[str], separator: str) -> str:
    """The character that ends nearly all rows and occurs nowhere else in them, as `;` does in WISDM; or ''."""
    rows = [line.rstrip(" ") for line in lines[:1000] if line.strip()]
    rows = rows[:-1] or rows  # The last row of a file often lacks it.
    for mark in _TERMINATORS.replace(separator, ""):
        if rows and sum(row.endswith(mark) and row.count(mark) == 1 for row in rows) >= 0.9 * len(rows):
            return mark
    return ""


def _surplus(fields: list[str], width: int) -> int:
    """How far a row is from having `width` fields, apart from a separator at its end."""
    return 0 if fields[width:] == [""] else abs(len(fields) - width)


class Delimited:
    """A text table whose separator, header line and quoting are detected from its content."""

    def __init__(self, file: File, top: list[str], header_score: HeaderScore, space: Workspace) -> None:
        """`header_score` scores a row by how much it looks like the header, which may have titles above it."""
        self.path, self._file, self._space = file.path, file, space
        csv.field_size_limit(max(csv.field_size_limit(), LINE_BYTES))
        separators = [file.separator] if file.separator else _DELIMITERS
        rows = [
            (number, separator, _split(line, separator)[: MAX_COLUMNS + 1])
            for number, line in enumerate(top[:HEADER_WITHIN], 1)
            for separator in separators
            if line.strip()
        ]
        if file.header:
            self._skip, self.columns = 0, list(file.header)
            self._separator = min(rows, key=lambda row: _surplus(row[2], len(file.header)))[1]
        else:
            # Spaces split any title into many words, so they count only when nothing else finds the header.
            self._skip, self._separator, self.columns = max(
                rows, key=lambda row: (header_score(row[2]) - (1.5 if row[1] == " " else 0), len(row[2]) > 1)
            )
        check_width(self.path, len(self.columns))
        if (file.header or header_score(self.columns) < 2) and looks_like_sequences(top):
            raise BadFile(
                f"{self.path} is not a table, because its lines differ in length. "
                "If each line is a user and then that user's items, use `recx convert sequences`.",
                path=self.path,
            )
        self._terminator = _terminator(top[self._skip :], self._separator)
        if self._terminator:
            self.columns[-1] = self.columns[-1].removesuffix(self._terminator).rstrip()
            space.note_once(
                f"The {quoted(self._terminator)} at the end of each row is not read as part of the last field. "
                "To keep it, put that field in quotes."
            )
        self._copy = space.new_path()
        self._quote = self._escape = ""

    def _write_copy(self, sample: bool) -> tuple[int, bool]:
        """Returns how many lines are not empty, and whether any has a quote."""
        non_empty, has_quotes = 0, False
        with self._copy.open("w", encoding="utf-8", newline="\n") as copy:
            for first, lines in self._file.blocks(self._space, sample):
                body = lines[max(0, self._skip + 1 - first) :]
                if self._terminator:
                    body = [line.rstrip(" ").removesuffix(self._terminator) for line in body]
                if any(map(str.isspace, body)):
                    body = ["" if line.isspace() else line for line in body]
                copy.write(text := "\n".join([*body, ""]))
                # In a table of one column, DuckDB reads an empty line as a row.
                non_empty += len(body) - (body.count("") if len(self.columns) > 1 else 0)
                has_quotes |= '"' in text
        return non_empty, has_quotes

    def _whole_lines(self) -> int:
        """How many lines look like one whole row."""
        with self._copy.open(encoding="utf-8", newline="\n") as copy:
            return operator.countOf(map(str.count, copy, itertools.repeat(self._separator)), len(self.columns) - 1)

    def _sniff(self, regular: bool) -> None:
        """Detect the quoting. Files separated by commas, semicolons or spaces always use it. Others often contain
        literal quotes, so they use it only if they are not `regular`, which means one whole row on every line.
        """
        try:
            options = f"delim={literal(self._separator)}, all_varchar=true, comment=''"
            quote, escape = self._space.row(f"SELECT Quote, Escape FROM sniff_csv({sql_path(self._copy)}, {options})")
        except duckdb.Error:  # Some rows are malformed. `load` reports the first of them.
            quote = escape = ""
        if self._separator in ",; " or (quote == '"' and not regular):
            self._quote, self._escape = '"', "\\" if (quote, escape) == ('"', "\\") else '"'

    def _cell(self, index: int) -> str:
        """Without quoting, a fully quoted cell is still unescaped. The apostrophe that keeps a formula inert goes."""
        cell = f"c{index}"
        if not self._quote:
            whole = f"""starts_with({cell}, '"') AND regexp_full_match({cell}, '"([^"]|"")*"')"""
            cell = f"""if({whole}, replace({cell}[2:-2], '""', '"'), {cell})"""
        return f"if(ascii({cell}) = 39 AND regexp_matches({cell}, {literal(INERT)}), ({cell})[2:], {cell})"

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        non_empty, has_quotes = self._write_copy(sample)
        whole = self._whole_lines() if has_quotes else non_empty  # Only quotes can make a row of several lines.
        self._sniff(regular=whole == non_empty)
        columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(self.columns)))
        self._space.rows("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
        (read,) = self._space.row(
            f"""INSERT INTO {into} SELECT {select_cells(indices, self._cell)} FROM read_csv({sql_path(self._copy)},
                auto_detect=false, header=false, columns={{{columns}}}, delim={literal(self._separator)},
                quote={literal(self._quote)}, escape={literal(self._escape)}, comment='',
                {reader_options(parallel=not has_quotes)}, store_rejects=true)"""
        )
        rejected, unclosed = self._space.row(
            "SELECT count(DISTINCT line), count(*) FILTER (error_type = 'UNQUOTED VALUE') FROM reject_errors"
        )
        swallowed_lines = read + rejected < whole  # Skipping would lose those lines without a trace.
        if rejected and (not skip_bad_rows or (unclosed and swallowed_lines)):
            raise self._first_reject("error_type = 'UNQUOTED VALUE'" if skip_bad_rows else "true")
        if read + rejected != non_empty and not sample:
            self._check_record_count(read + rejected, whole, non_empty)
        return rejected

    def _first_reject(self, condition: str) -> InputError:
        record, kind, text = self._space.row(
            f"SELECT line, error_type, csv_line FROM reject_errors WHERE {condition} ORDER BY line LIMIT 1"
        )
        where = next(itertools.islice(self._records(), record - 1, None), (str(self.path),))[0]
        if kind == "UNQUOTED VALUE":
            return BadRow(
                f"{where}: a quoted field is not closed where it should be: {quoted(text.strip())}.", where=where
            )
        return malformed(where, f"{quoted(text.strip())} does not have the table's {len(self.columns)} fields")

    def _check_record_count(self, counted: int, whole: int, non_empty: int) -> None:
        """Recount records that span lines, because DuckDB silently drops a last record whose quote is not closed."""
        count, last, first_multiline = 0, "", ""
        for where, fields in self._records():
            if fields:
                count, last = count + 1, where
                first_multiline = first_multiline or (where if any("\n" in field for field in fields) else "")
        if count != counted:
            raise BadRow(f"{last}: a quoted field is not closed before the file ends.", where=last)
        warning = f"{first_multiline}: quoted text runs on over lines that look like rows. Check for a stray quote."
        if whole == non_empty:
            raise BadRow(warning)
        if counted < whole:
            self._space.progress.warn(warning)

    def location(self, row: int) -> str:
        return next(itertools.islice((where for where, fields in self._records() if fields), row, None), str(self.path))

    def _records(self) -> Iterator[tuple[str, list[str]]]:
        """Where each record starts, and its fields. DuckDB knows only a record's number."""
        with self._copy.open(encoding="utf-8", newline="\n") as copy:
            reader = csv.reader(
                copy,
                delimiter=self._separator[0],
                quoting=csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE,
                escapechar="\\" if self._escape == "\\" else None,
                skipinitialspace=True,
            )
            start = self._skip + 1
            try:
                for fields in reader:
                    yield f"{self.path}, line {start}", fields
                    start = self._skip + reader.line_num + 1
            except csv.Error:  # A field is longer than the size limit.
                raise BadRow(f"{self.path}, line {start}: a quoted field is not closed.") from None

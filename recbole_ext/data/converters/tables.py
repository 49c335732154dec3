"""CSV, JSON lines and Parquet as DuckDB relations in which every cell is text.

DuckDB never guesses a type here: its guesses merge the ids `1e3` and `1000`, and swap day and month.
Text files are first copied to plain UTF-8, which undoes compression and odd line ends in one place.
"""

import csv
import glob
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import duckdb

from recbole_ext.data.converters.json_lines import check_depth, parse_record
from recbole_ext.data.converters.workspace import Workspace, literal
from recbole_ext.data.lines import HEADER_WITHIN, MAX_LINE, read_blocks, top_lines
from recbole_ext.errors import InputError, quoted

MAX_COLUMNS = 10_000
_SEPARATORS = ("\t", ",", ";", "|", "::", " ")
_LINE_BYTES = 4 * MAX_LINE


@dataclass(frozen=True)
class File:
    """A table's path, and what is known of its layout beforehand."""

    path: Path
    encoding: str = "utf-8"
    header: Sequence[str] = ()  # The columns of a file that has no header.
    separator: str | None = None

    def blocks(self, space: Workspace) -> Iterator[tuple[int, list[str]]]:
        return read_blocks(self.path, self.encoding, "--encoding ", space.progress)

    def top(self) -> list[str]:
        return top_lines(self.path, self.encoding, "--encoding ")


class Table(Protocol):
    path: Path
    columns: list[str]

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool) -> int:
        """Append these columns' well-formed rows to the table `into`. Returns how many were malformed."""

    def place(self, row: int) -> str:
        """Where the row with this index, from 0, stands in the file."""


def malformed(where: str, problem: str) -> InputError:
    return InputError(f"{where}: {problem}. Mend it, or drop such rows with --skip-bad-rows.")


def _path(path: Path) -> str:
    return literal(glob.escape(str(path.absolute())))


def _reader_options() -> str:
    """DuckDB's parallel reader can lose or invent rows where two buffers meet, and says nothing of it."""
    return f"parallel=false, max_line_size={_LINE_BYTES}, buffer_size={_LINE_BYTES}, hive_partitioning=false"


def _cells(indices: Sequence[int | None], cell: Callable[[int], str]) -> str:
    return ", ".join("NULL" if index is None else cell(index) for index in indices)


def _split(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        return line.split(separator)
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


class Delimited:
    def __init__(self, file: File, top: list[str], is_header: Callable[[list[str]], int], space: Workspace) -> None:
        """`is_header` scores a row by how much it looks like the header, which may have titles above it."""
        self.path, self._file, self._space = file.path, file, space
        csv.field_size_limit(max(csv.field_size_limit(), _LINE_BYTES))
        separators = [file.separator] if file.separator else _SEPARATORS
        rows = [
            (number, separator, _split(line, separator)[: MAX_COLUMNS + 1])
            for number, line in enumerate(top[:HEADER_WITHIN], 1)
            for separator in separators
            if line.strip()
        ]
        if file.header:
            self._skip, self.columns = 0, list(file.header)
            self._separator = min(rows, key=lambda row: abs(len(row[2]) - len(file.header)))[1]
        else:
            # Spaces split any title into many words, so they count only when nothing else finds the header.
            self._skip, self._separator, self.columns = max(
                rows, key=lambda row: (is_header(row[2]) - (row[1] == " ") * 1.5, len(row[2]) > 1)
            )
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(f"{self.path} has more than the limit of {MAX_COLUMNS:,} columns.")
        self._copy = space.new_path()
        self._quote = self._escape = ""

    def _write_copy(self) -> None:
        with self._copy.open("w", encoding="utf-8", newline="\n") as copy:
            for first, lines in self._file.blocks(self._space):
                body = lines[max(0, self._skip + 1 - first) :]
                if any(map(str.isspace, body)):
                    body = ["" if line.isspace() else line for line in body]
                copy.write("\n".join([*body, ""]))

    def _sniff(self) -> None:
        """Commas and semicolons always go with quoting. Tab-separated files often have bare quotes."""
        try:
            sniffed = f"sniff_csv({_path(self._copy)}, delim={literal(self._separator)}, all_varchar=true, comment='')"
            quote, escape = self._space.row(f"SELECT Quote, Escape FROM {sniffed}")
        except duckdb.Error:  # Malformed rows. Reading will name the first.
            quote = escape = ""
        if self._separator in ",; " or quote == '"':
            self._quote, self._escape = '"', "\\" if (quote, escape) == ('"', "\\") else '"'

    def _cell(self, index: int) -> str:
        """Without quoting, a cell that is quoted whole is still unescaped, as in an atomic file."""
        cell = f"c{index}"
        if self._quote:
            return cell
        whole = f"""starts_with({cell}, '"') AND regexp_full_match({cell}, '"([^"]|"")*"')"""
        return f"""if({whole}, replace({cell}[2:-2], '""', '"'), {cell})"""

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool) -> int:
        self._write_copy()
        self._sniff()
        columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(self.columns)))
        self._space.rows("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
        self._space.rows(
            f"""INSERT INTO {into} SELECT {_cells(indices, self._cell)} FROM read_csv({_path(self._copy)},
                auto_detect=false, header=false, columns={{{columns}}}, delim={literal(self._separator)},
                quote={literal(self._quote)}, escape={literal(self._escape)}, comment='',
                {_reader_options()}, store_rejects=true)"""
        )
        # An unclosed quote runs on over later rows, which skipping would lose without a trace.
        runs_on = "error_type = 'UNQUOTED VALUE' AND contains(trim(csv_line, chr(10)), chr(10))"
        fatal = runs_on if skip_bad_rows else "true"
        for record, kind, text in self._space.rows(
            f"SELECT line, error_type, csv_line FROM reject_errors WHERE {fatal} ORDER BY line LIMIT 1"
        ):
            where = self._place(record - 1, count_empty=True)
            if kind == "UNQUOTED VALUE":
                raise InputError(f"{where}: a quoted field is not closed where it should be: {quoted(text.strip())}.")
            raise malformed(where, f"{quoted(text.strip())} does not have the table's {len(self.columns)} fields")
        return self._space.row("SELECT count(DISTINCT line) FROM reject_errors")[0]

    def place(self, row: int) -> str:
        return self._place(row, count_empty=False)

    def _place(self, record: int, count_empty: bool) -> str:
        """DuckDB counts records, which can span lines, so the line is found by reading again."""
        with self._copy.open(encoding="utf-8", newline="\n") as copy:
            reader = csv.reader(
                copy,
                delimiter=self._separator[0],
                quoting=csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE,
                escapechar="\\" if self._escape == "\\" else None,
                skipinitialspace=True,
            )
            start = 1
            for fields in reader:
                record -= bool(fields) or count_empty
                if record < 0:
                    break
                start = reader.line_num + 1
        return f"{self.path}, line {self._skip + start}"


class JsonLines:
    def __init__(self, file: File, top: list[str], space: Workspace) -> None:
        self.path, self._file, self._space, self._copy = file.path, file, space, space.new_path()
        # Keys that differ only in letter case are one column.
        self._spellings: dict[str, dict[str, None]] = {}
        for number, line in enumerate(top[:1000], 1):
            check_depth(self.path, number, line)
            for key in parse_record(line.strip()) or ():
                self._spellings.setdefault(str(key).casefold(), {})[str(key)] = None
        if not self._spellings:
            raise InputError(f"{self.path} is not JSON lines, which has one whole object on each line.")
        self.columns = [next(iter(keys)) for keys in self._spellings.values()]

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool) -> int:
        with self._copy.open("w", encoding="utf-8", newline="\n") as copy:
            for first, lines in self._file.blocks(self._space):
                numbered = [(number, line) for number, line in enumerate(lines, first) if line.strip()]
                for number, line in numbered:
                    check_depth(self.path, number, line)
                text = "".join(f"{number}\x1f{line.replace(chr(0x1F), chr(1))}\n" for number, line in numbered)
                copy.write(text)
        spellings = list(self._spellings.values())
        keys = [key for index in indices if index is not None for key in spellings[index]]
        pointers = ", ".join(literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)

        def cell(index: int) -> str:
            return f"coalesce({', '.join(f'cells[{keys.index(key) + 1}]' for key in spellings[index])})"

        self._space.rows(
            f"""CREATE OR REPLACE TABLE parsed AS
                SELECT line, if(starts_with(ltrim(text, ' \t'), '{{') AND json_valid(text),
                    json_extract_string(text, [{pointers}]), NULL) AS cells
                FROM read_csv({_path(self._copy)}, auto_detect=false, header=false, delim=chr(31), quote='', escape='',
                    columns={{line: 'BIGINT', text: 'VARCHAR'}},
                    {_reader_options()})"""
        )
        count, first = self._space.row("SELECT count(*), min(line) FROM parsed WHERE cells IS NULL")
        if count and not skip_bad_rows:
            raise malformed(f"{self.path}, line {first}", "this is not one whole JSON object")
        self._space.rows(f"INSERT INTO {into} SELECT {_cells(indices, cell)} FROM parsed WHERE cells IS NOT NULL")
        self._space.rows("DROP TABLE parsed")
        return count

    def place(self, row: int) -> str:
        with self._copy.open("rb") as copy:
            return f"{self.path}, line {int(next(itertools.islice(copy, row, None)).partition(bytes([0x1F]))[0])}"


class Parquet:
    def __init__(self, path: Path, space: Workspace) -> None:
        self.path, self._space = path, space
        self._source = f"read_parquet({_path(path)}, hive_partitioning=false)"
        described = self._run(f"DESCRIBE FROM {self._source}")
        self.columns, self._types = [row[0] for row in described], [row[1] for row in described]

    def _run(self, sql: str) -> list[tuple]:
        try:
            return self._space.rows(sql)
        except duckdb.Error as error:
            raise InputError(f"Cannot read {self.path} as Parquet: {str(error).splitlines()[0]}") from error

    def _cell(self, index: int) -> str:
        cell, kind = f"#{index + 1}", self._types[index]
        if kind in ("DOUBLE", "FLOAT"):  # pandas stores whole ids as floats as soon as one is missing.
            return rf"regexp_replace({cell}::VARCHAR, '\.0$', '')"
        return f"to_json({cell})::VARCHAR" if kind.endswith("]") else f"{cell}::VARCHAR"

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool) -> int:
        with self._space.progress.task(f"Reading {self.path.name}", None):
            self._run(f"INSERT INTO {into} SELECT {_cells(indices, self._cell)} FROM {self._source}")
        return 0

    def place(self, row: int) -> str:
        return f"{self.path}, row {row + 1}"


def open_table(file: File, is_header: Callable[[list[str]], int], space: Workspace) -> Table:
    suffix = file.path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return Parquet(file.path, space)
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{file.path} is a spreadsheet. Save it as CSV first.")
    top = file.top()
    first = next(line.strip() for line in top if line.strip())
    if first.startswith("{") or {".json", ".jsonl", ".ndjson"} & {part.lower() for part in file.path.suffixes[-2:]}:
        return JsonLines(file, top, space)
    return Delimited(file, top, is_header, space)

"""JSON lines as a table."""

import itertools
from collections.abc import Sequence

from recbole_ext.converters.json_lines import check_depth, parse_record
from recbole_ext.converters.table import File, malformed, reader_options, select_cells, sql_path
from recbole_ext.converters.workspace import Workspace, literal
from recbole_ext.errors import InputError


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
                FROM read_csv({sql_path(self._copy)}, auto_detect=false, header=false, delim=chr(31), quote='',
                    escape='', columns={{line: 'BIGINT', text: 'VARCHAR'}}, {reader_options()})"""
        )
        count, first = self._space.row("SELECT count(*), min(line) FROM parsed WHERE cells IS NULL")
        if count and not skip_bad_rows:
            raise malformed(f"{self.path}, line {first}", "this is not one whole JSON object")
        self._space.rows(f"INSERT INTO {into} SELECT {select_cells(indices, cell)} FROM parsed WHERE cells IS NOT NULL")
        self._space.rows("DROP TABLE parsed")
        return count

    def place(self, row: int) -> str:
        with self._copy.open("rb") as copy:
            return f"{self.path}, line {int(next(itertools.islice(copy, row, None)).partition(bytes([0x1F]))[0])}"

"""Expands folders and archives into lists of files.

In folders of parts, as Spark and Hive write them, a folder's name such as `domain=books` is a column.
"""

import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from recbole_ext.errors import BadFile, DiskFull, NotFound, quoted, some
from recbole_ext.io.database import literal
from recbole_ext.io.names import natural_key
from recbole_ext.io.table_base import HeaderScore, Table
from recbole_ext.io.workspace import Workspace

# Files that hold no data. They are skipped without a note.
_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|\..*\.crc|\.DS_Store|\.git\w*|\._.*|~\$.*\.xls."
)
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_TAR = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def _partitions(folders: Sequence[str]) -> dict[str, str | None]:
    found = filter(None, map(_PARTITION.fullmatch, folders))
    return {unquote(match[1]): None if match[2] == _NULL else unquote(match[2]) for match in found}


def list_parts(folder: Path, shown: Path, space: Workspace) -> list[Path]:
    """The folder's data files in natural order. Their Hive columns are recorded in `space.partitions`.

    `shown` is the folder or archive as the user named it.
    """
    relatives = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    files, skipped = [], []
    for relative in sorted(relatives, key=lambda path: [natural_key(part) for part in path.parts]):
        path = folder / relative
        empty_part = relative.name.startswith("part-") and not path.stat().st_size
        if empty_part or any(map(_MARKER.fullmatch, relative.parts)):
            continue
        if any(part.startswith(".") or part == "_temporary" for part in relative.parts):
            skipped.append(quoted(relative.as_posix()))
            continue
        files.append(path)
        space.partitions[path] = _partitions([folder.name if folder == shown else "", *relative.parent.parts])
    if skipped:
        space.note_once(
            f"Skipped hidden or temporary files in {shown}: {some(skipped, 3)}. To read one, name it as a source."
        )
    return files


class Partitioned:
    """A part, with one more column for each folder such as `domain=books` that it is in."""

    def __init__(self, table: Table, header_score: HeaderScore, space: Workspace) -> None:
        self.path, self.columns, self._table, self._space = table.path, list(table.columns), table, space
        self._values: dict[int, str | None] = {}
        for name, value in space.partitions[table.path].items():
            # A folder `date=2024-01-31` must not compete with the exact times in its files.
            competes = header_score([name]) and header_score([*table.columns, name]) == header_score(table.columns)
            if name.casefold() in map(str.casefold, table.columns):
                space.note_once(f"The column {quoted(name)} is read from the files, not from their folders' names.")
            elif competes:
                space.note_once(
                    f"{quoted(name)} in the folders' names is not used, because the files have a column for that role. "
                    "To use it, name it with the role's flag."
                )
            else:
                self._values[len(self.columns)] = value
                self.columns.append(name)

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        if self._values.keys().isdisjoint(indices):
            return self._table.load(into, indices, skip_bad_rows, sample)
        cells = [f"c{place}" for place in range(len(indices))]
        self._space.rows(f"CREATE OR REPLACE TABLE part_cells ({', '.join(f'{cell} VARCHAR' for cell in cells)})")
        own = [None if index in self._values else index for index in indices]
        bad = self._table.load("part_cells", own, skip_bad_rows, sample)
        filled = f"trim(concat({', '.join(cells)})) <> ''"  # An empty row stays empty.
        for place, index in enumerate(indices):
            if index is not None and (value := self._values.get(index)):
                cells[place] = f"if({filled}, {literal(value)}, NULL)"
        self._space.rows(f"INSERT INTO {into} SELECT {', '.join(cells)} FROM part_cells; DROP TABLE part_cells")
        return bad

    def location(self, row: int) -> str:
        return self._table.location(row)


def _unpack(archive: Path, folder: Path, wanted: Callable[[str], object]) -> Path:
    """Only plain files. Neither library writes outside `folder`."""
    folder.mkdir(parents=True)
    try:
        is_zip = archive.suffix.lower() == ".zip"
        opened: Any = zipfile.ZipFile(archive) if is_zip else tarfile.open(archive)  # noqa: SIM115
        with opened:
            for member in opened.infolist() if is_zip else filter(tarfile.TarInfo.isfile, opened):
                if is_zip:
                    member.filename = member.filename.replace("\\", "/")  # As some Windows programs write them.
                name, size = (member.filename, member.file_size) if is_zip else (member.name, member.size)
                if wanted(name.rpartition("/")[2]):
                    if size > shutil.disk_usage(folder).free:
                        raise DiskFull(
                            f"{archive} holds {quoted(name)} of {size:,} bytes, more than the disk has free."
                        )
                    opened.extract(member, folder, **({} if is_zip else {"filter": "data"}))
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError) as error:
        raise BadFile(f"Cannot unpack {archive}: {str(error).splitlines()[0]}", path=archive) from error
    return folder


def readable_twice(path: Path, folder: Path) -> Path:
    """A file as it is, or what a pipe holds as a file in the new `folder`."""
    if not path.is_fifo():
        return path
    folder.mkdir()
    with path.open("rb") as pipe, (folder / path.name).open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return folder / path.name


def expand(sources: Iterable[Path], space: Workspace, wanted: Callable[[str], object] = bool) -> list[Path]:
    """List the files among the sources and in their folders. Only the `wanted` names are unpacked from archives."""
    files = []
    for source in sources:
        if not source.exists():
            raise NotFound(f"There is no file or folder {source}.", path=source)
        if source.is_file() and source.name.lower().endswith((".zip", *_TAR)):
            files += list_parts(_unpack(source, space.new_path() / source.name, wanted), source, space)
        elif source.is_dir():
            files += list_parts(source, source, space)
        else:
            files.append(readable_twice(source, space.new_path()))
    return list(dict.fromkeys(files))

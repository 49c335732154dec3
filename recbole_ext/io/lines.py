"""Text files, compressed or not, as numbered blocks of lines."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from recbole_ext.errors import BadFile, NoData, OverLimit
from recbole_ext.progress import SILENT, Progress

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE = 2**24  # Characters.
HEADER_WITHIN = 50  # Lines. Titles and notes may stand above a header.
_BLOCK = 2**22
ENCODINGS = ("utf-8", "utf-32", "utf-16", "cp1252")
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file as it is stored, and unpacked."""
    try:
        with path.open("rb") as raw:
            yield raw, _UNPACKERS.get(path.suffix.lower(), lambda raw: raw)(raw)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise BadFile(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.", path=path) from error


def encoding_of(path: Path, usual: str | None = None) -> str:
    """The first of ENCODINGS that fits the first block that is not ASCII. An earlier file's replaces the last."""
    from charset_normalizer import from_bytes

    with _opened(path) as (_, file):
        blocks = iter(lambda: file.read(_BLOCK) + file.readline(MAX_LINE), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
    # Padding completes a wide character. The library's own ranking reads some short UTF-8 files as Windows-1252.
    names = [*ENCODINGS] if usual in (None, *ENCODINGS) else [*ENCODINGS[:-1], codecs.lookup(str(usual)).name]
    fits = from_bytes(sample + b"\0" * (-len(sample) % 4), cp_isolation=names, threshold=math.inf)
    found = {codecs.lookup(name).name for match in fits for name in match.could_be_from_charset}
    return next((name for name in names if name in found), ENCODINGS[0])


@contextmanager
def open_text(path: Path, encoding: str, option: str = "--encoding ") -> Iterator[tuple[Any, TextIO]]:
    """The file as it is stored, and as text. `option` is how the user names another encoding."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with _opened(path) as (raw, unpacked), io.TextIOWrapper(unpacked, encoding=codec) as file:
            yield raw, file
    except UnicodeError as error:
        likely = encoding_of(path)
        advice = f"Name its encoding, as in {option}{'cp1252' if likely == encoding else likely}."
        raise BadFile(f"{path} is not {encoding} text.", advice, path=path, encoding=encoding) from error


def read_blocks(
    path: Path, encoding: str = "utf-8", progress: Progress = SILENT, option: str = "--encoding "
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of a block's first line, and its lines without their ends."""
    number, position = 1, 0
    with (
        open_text(path, encoding, option) as (raw, file),
        progress.task(f"Reading {path.name}", path.stat().st_size) as advance,
    ):
        while block := file.read(_BLOCK):
            lines = (block + file.readline(MAX_LINE + 1)).removesuffix("\n").split("\n")
            if len(lines[-1]) > MAX_LINE:
                where = f"{path}, line {number + len(lines) - 1}"
                raise OverLimit(f"{where} is longer than the limit of {MAX_LINE:,} characters.", limit=MAX_LINE)
            yield number, lines
            advance(raw.tell() - position)
            number, position = number + len(lines), raw.tell()


def top_lines(path: Path, encoding: str = "utf-8", option: str = "--encoding ") -> list[str]:
    """The first block of a file that is not empty."""
    lines = next(read_blocks(path, encoding, option=option), (1, []))[1]
    if not any(line.strip() for line in lines[:HEADER_WITHIN]):
        raise NoData(f"{path} is empty" + (f" in its first {HEADER_WITHIN} lines." if any(lines) else "."), path=path)
    return lines

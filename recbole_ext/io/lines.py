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
from typing import Any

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


def encoding_of(path: Path) -> str:
    """The first of ENCODINGS that fits the first block that is not ASCII."""
    from charset_normalizer import from_bytes

    with _opened(path) as (_, file):
        blocks = iter(lambda: file.read(_BLOCK) + file.readline(MAX_LINE), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
    # Padding completes a wide character. The library's own ranking reads some short UTF-8 files as Windows-1252.
    fits = from_bytes(sample + b"\0" * (-len(sample) % 4), cp_isolation=[*ENCODINGS], threshold=math.inf)
    found = {name.replace("_", "-") for match in fits for name in match.could_be_from_charset}
    return next((name for name in ENCODINGS if name in found), ENCODINGS[0])


def read_blocks(
    path: Path, encoding: str = "utf-8", progress: Progress = SILENT, option: str = "--encoding "
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of a block's first line, and its lines without their ends.

    `option` is how the user names another encoding.
    """
    codec, number, position = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding, 1, 0
    try:
        with (
            _opened(path) as (raw, unpacked),
            io.TextIOWrapper(unpacked, encoding=codec) as file,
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
    except UnicodeError as error:
        advice = (
            f"Name its encoding, as in {option}{'cp1252' if (likely := encoding_of(path)) == encoding else likely}."
        )
        raise BadFile(f"{path} is not {encoding} text.", advice, path=path, encoding=encoding) from error


def top_lines(path: Path, encoding: str = "utf-8", option: str = "--encoding ") -> list[str]:
    """The first block of a file that is not empty."""
    lines = next(read_blocks(path, encoding, option=option), (1, []))[1]
    if not any(line.strip() for line in lines[:HEADER_WITHIN]):
        raise NoData(f"{path} is empty" + (f" in its first {HEADER_WITHIN} lines." if any(lines) else "."), path=path)
    return lines

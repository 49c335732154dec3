"""Text files, compressed or not, as numbered blocks of lines."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recbole_ext.errors import InputError
from recbole_ext.progress import SILENT, Progress

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE = 2**24  # Characters.
HEADER_WITHIN = 50  # Lines. Titles and notes may stand above a header.
_BLOCK = 2**22
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_BYTE_ORDER_MARKS = {  # UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_blocks(path: Path, encoding: str, option: str, progress: Progress = SILENT) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of a block's first line, and its lines without their ends.

    `option` is how the user names another encoding.
    """
    unpack = _UNPACKERS.get(path.suffix.lower(), lambda raw: raw)
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    number, position = 1, 0
    try:
        with (
            path.open("rb") as raw,
            io.TextIOWrapper(unpack(raw), encoding=codec) as file,
            progress.task(f"Reading {path.name}", path.stat().st_size) as advance,
        ):
            while block := file.read(_BLOCK):
                lines = (block + file.readline(MAX_LINE + 1)).removesuffix("\n").split("\n")
                if len(lines[-1]) > MAX_LINE:
                    where = f"{path}, line {number + len(lines) - 1}"
                    raise InputError(f"{where} is longer than the limit of {MAX_LINE:,} characters.")
                yield number, lines
                advance(raw.tell() - position)
                number, position = number + len(lines), raw.tell()
    except UnicodeError as error:
        start = getattr(error, "object", b"")[:4]
        likely = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "cp1252")
        raise InputError(f"{path} is not {encoding} text. Name its encoding, as in {option}{likely}.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def top_lines(path: Path, encoding: str, option: str) -> list[str]:
    """The first block of a file that is not empty."""
    lines = next(read_blocks(path, encoding, option), (1, []))[1]
    if not any(line.strip() for line in lines[:HEADER_WITHIN]):
        raise InputError(f"{path} is empty" + (f" in its first {HEADER_WITHIN} lines." if any(lines) else "."))
    return lines

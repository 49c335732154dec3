"""Text files as numbered blocks of lines."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from recbole_ext.errors import InputError

MAX_LINE = 2**24  # Characters.
_BLOCK = 2**22


def read_blocks(path: Path, encoding: str, option: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of a block's first line, and its lines without their ends.

    `option` is how the user names another encoding.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    number = 1
    try:
        with opener(path, "rt", encoding=codec) as file:
            while block := file.read(_BLOCK):
                lines = (block + file.readline(MAX_LINE + 1)).removesuffix("\n").split("\n")
                if len(lines[-1]) > MAX_LINE:
                    where = f"{path}, line {number + len(lines) - 1}"
                    raise InputError(f"{where} is longer than the limit of {MAX_LINE:,} characters.")
                yield number, lines
                number += len(lines)
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text. Name its encoding, as in {option}cp1252.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error

"""Arrays that may be larger than memory.

An array of more than `LARGE` rows lies in a file that is mapped, and is computed a block at a time. A smaller one is an
ordinary array, and is its own only block. So one piece of code serves both.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy import ndarray

from recbole_ext.arrays import stable_order
from recbole_ext.files import replacing, scratch_folder, writing

LARGE = 2**22
_SAMPLES_PER_GROUP = 256
_remembered: dict[tuple[Hashable, ...], Any] = {}


def is_large(rows: int) -> bool:
    return rows > LARGE


def spans(rows: int) -> Iterator[slice]:
    """There is always one, so that an empty result still has a type."""
    step = max(1, LARGE // 8) if is_large(rows) else LARGE
    return (slice(start, min(rows, start + step)) for start in range(0, max(rows, 1), step))


def blocks(*arrays: Any) -> Iterator[tuple[Any, ...]]:
    """The same rows of each array. None stays None."""
    return (tuple(None if x is None else x[span] for x in arrays) for span in spans(len(arrays[0])))


class Growing:
    """An array that is made by appending blocks. Once it is large, it moves to a nameless file in the cache folder."""

    _kind: np.dtype

    def __init__(self) -> None:
        self.rows, self._held = 0, list[ndarray]()
        self._file: IO[bytes] | None = None

    def append(self, block: ndarray) -> None:
        self._kind = self._kind if self.rows else block.dtype
        self.rows += len(block)
        self._held.append(block.astype(self._kind, copy=False))
        if is_large(self.rows):
            if self._file is None:
                self._folder = scratch_folder()
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            with writing(self._folder):
                self._file.writelines(np.ascontiguousarray(held).view(np.uint8).data for held in self._held)
                self._file.flush()
            self._held = []

    def array(self) -> ndarray:
        if self._file is None:
            return self._held[0] if len(self._held) == 1 else np.concatenate(self._held, dtype=self._kind)
        with self._file:
            return np.frombuffer(mmap.mmap(self._file.fileno(), 0), self._kind)


def joined_columns(parts: Iterable[Sequence[ndarray]]) -> list[ndarray]:
    """Each part has a block of each column."""
    columns: list[Growing] = []
    for part in parts:
        columns = columns or [Growing() for _ in part]
        for column, block in zip(columns, part, strict=True):
            column.append(block)
    return [column.array() for column in columns]


def joined(parts: Iterable[ndarray]) -> ndarray:
    return joined_columns([part] for part in parts)[0]


def full(rows: int, value: Any, kind: Any) -> ndarray:
    return joined(np.full(span.stop - span.start, value, kind) for span in spans(rows))


def arange(rows: int) -> ndarray:
    return joined(np.arange(span.start, span.stop) for span in spans(rows))


def each(function: Callable[..., Any], *arrays: Any) -> ndarray:
    """`function(*arrays)`, for one that looks at each row alone."""
    return joined(function(*block) for block in blocks(*arrays))


def count(function: Callable[..., ndarray], *arrays: Any) -> int:
    """How many rows `each` would make true."""
    return sum(int(np.count_nonzero(function(*block))) for block in blocks(*arrays))


def where(function: Callable[..., ndarray], *arrays: Any) -> ndarray:
    """The rows that `each` would make true."""
    parts = zip(spans(len(arrays[0])), blocks(*arrays), strict=True)
    return joined(span.start + np.flatnonzero(function(*block)) for span, block in parts)


def take(values: ndarray, indices: ndarray) -> ndarray:
    return each(values.__getitem__, indices)


def compress(values: ndarray, mask: ndarray) -> ndarray:
    return each(ndarray.__getitem__, values, mask)


def prepended(value: Any, values: ndarray) -> ndarray:
    return joined([np.array([value], values.dtype), *(block for (block,) in blocks(values))])


def running_sums(values: ndarray, kind: Any = np.int64) -> ndarray:
    def sums() -> Iterator[ndarray]:
        before = np.zeros(1, kind)
        for (block,) in blocks(values):
            yield (own := np.cumsum(block, dtype=kind) + before)
            before = own[-1:]

    return joined(sums())


def tally(codes: ndarray, size: int, counted: ndarray | None = None) -> ndarray:
    """(size) how often each code occurs, in the rows of the mask `counted`."""
    counts = full(size, 0, np.int64)
    for block, mask in blocks(codes, counted):
        np.add.at(counts, block if mask is None else block[mask], 1)
    return counts


def count_runs(function: Callable[[ndarray], ndarray], values: ndarray) -> int:
    """How many different values `function(values)` has, if equal ones are neighbours."""
    runs, last = 0, -1
    for (block,) in blocks(values) if len(values) else ():
        own = function(block)
        runs, last = runs + int(np.count_nonzero(np.diff(own, prepend=last))), own[-1]
    return runs


def inverse(order: ndarray) -> ndarray:
    """Of a permutation."""
    places = full(len(order), 0, np.int32)
    for span in spans(len(order)):
        places[order[span]] = np.arange(span.start, span.stop)
    return places


def shards(offsets: ndarray) -> Iterator[tuple[slice, ndarray]]:
    """Of sequences that start at the `offsets`: some at a time, and their rows' offsets. Only one alone is large."""
    first, size = 0, LARGE // 4 if is_large(offsets[-1]) else LARGE
    while True:
        end = min(len(offsets) - 1, max(first + 1, int(np.searchsorted(offsets, offsets[first] + size, "right")) - 1))
        yield slice(first, end), offsets[first : end + 1]
        if (first := end) == len(offsets) - 1:
            return


def _bounds(key: ndarray) -> ndarray:
    """They cut the key's values into ranges with about as many rows. A value with more rows gets a range to itself."""
    count = min(len(key) // max(1, LARGE // 4), 2**14)
    sample = np.sort(key[:: max(1, len(key) // (count * _SAMPLES_PER_GROUP))])
    cuts = sample[len(sample) * np.arange(count) // count]
    frequent = cuts[1:][cuts[1:] == cuts[:-1]]
    if key.dtype.kind in "if":
        cuts = np.append(cuts, frequent + 1 if key.dtype.kind == "i" else np.nextafter(frequent, np.inf))
    return np.unique(cuts)


def groups(key: ndarray, arrays: Sequence[ndarray]) -> Iterator[list[ndarray]]:
    """The arrays' rows, by ascending ranges of the key. In a group, they keep their order."""
    if not is_large(len(key)):
        yield list(arrays)
        return
    bounds, starts = _bounds(key), []

    def by_group(span: slice) -> list[ndarray]:
        numbers = np.searchsorted(bounds, key[span], "right").astype(np.uint16)
        order = np.argsort(numbers, kind="stable")
        starts.append(span.start + np.searchsorted(numbers[order], np.arange(len(bounds) + 2)))
        return [x[span][order] for x in arrays]

    columns = joined_columns(map(by_group, spans(len(key))))
    for group in range(len(bounds) + 1):
        if pieces := [slice(*own[group : group + 2]) for own in starts if own[group] < own[group + 1]]:
            yield [joined(x[piece] for piece in pieces) for x in columns]


def sorted_rows(key: ndarray, *arrays: ndarray) -> list[ndarray]:
    """The key and the arrays, in the key's stable order."""

    def parts() -> Iterator[Sequence[ndarray]]:
        for own in groups(key, [key, *arrays]):
            if is_large(len(own[0])) and not count(np.not_equal, own[0][1:], own[0][:-1]):
                yield from blocks(*own)
            else:
                order = stable_order(own[:1])
                yield [x[order] for x in own]

    return joined_columns(parts())


def ranked(values: ndarray, places: Iterable[int]) -> list[Any]:
    """The values that would stand at these places, were they sorted."""
    found, before, places = dict[int, Any](), 0, list(places)
    for (own,) in groups(values, [values]):
        if inside := [place - before for place in places if 0 <= place - before < len(own)]:
            found |= dict(zip((place + before for place in inside), np.partition(own, inside)[inside], strict=True))
        before += len(own)
    return [found[place] for place in places]


def remembered(name: Hashable, sources: Sequence[ndarray | None], compute: Callable[[], Any]) -> Any:
    """What is computed from these very arrays is kept for as long as they all live. It must not refer to them."""
    if (value := _remembered.get(key := (name, *map(id, sources)))) is None:
        value = _remembered[key] = compute()
        for source in sources:
            if source is not None:
                weakref.finalize(source, _remembered.pop, key, None)
    return value


def load(path: Path) -> ndarray:
    """Read-only, from a .npy file."""
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def save(path: Path, array: ndarray) -> None:
    """As a .npy file. An array that `load` gave becomes a hard link to its file, where the disks allow that."""
    with replacing(path) as partial:
        source: Any = array
        while type(source) is ndarray:
            source = source.base
        if isinstance(source, np.memmap) and (source.shape, source.strides) == (array.shape, array.strides):
            with suppress(OSError):
                os.link(str(source.filename), partial)
        if not partial.exists():
            with partial.open("wb") as file:
                np.save(file, array, allow_pickle=False)

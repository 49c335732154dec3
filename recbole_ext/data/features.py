"""The columns of the atomic files beside ids and times: as arrays for a model, and as text for rules.

For a model, tokens become codes from 1, with 0 for a blank, and numbers become float32.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypedDict

import numpy as np

from recbole_ext import mapped
from recbole_ext.data.atomic import AtomicFile, Reader, Rows, Vocabulary, floats
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import BadFile, BadSetting, InputError, MissingColumn, OverLimit, some, suggestion
from recbole_ext.progress import SILENT, Progress

_MOST_OPTIONAL_CELLS = 2**22
Cell = str | list[str]
_LONGEST = 200  # Characters in the mean cell of a column that a run keeps. Longer ones are prose.


def as_float32(values: np.ndarray, name: str, progress: Progress) -> np.ndarray:
    """As in RecBole, a missing number becomes the mean of the others."""
    known = mapped.each(lambda own: own[np.isfinite(own)], flat := values.reshape(-1))
    if len(known) < values.size:
        progress.warn(f"{values.size - len(known):,} values of {name} are missing, and are replaced by its mean.")
        mean = known.mean() if len(known) else 0
        flat = mapped.each(lambda own: np.where(np.isfinite(own), own, mean), flat)
    is_large = max(known.max(initial=0), -known.min(initial=0)) > 2**24
    if is_large and mapped.count(lambda own: own.astype(np.float32) != own, known):
        progress.warn(f"{name} has large numbers, which models get rounded to float32. Subtract an offset from them.")
    return mapped.each(lambda own: own.astype(np.float32), flat).reshape(values.shape)


def side_column(
    file: AtomicFile,
    side: str,
    name: str,
    ids: Sequence[str],
    vocabulary: Vocabulary,
    separator: str,
    limit: float = math.inf,
) -> np.ndarray:
    """A row for each of the users or items. Lists are padded with 0, and a missing number is NaN."""
    kind, table = file.types[name.lower()], file.table(file.id_column(side), [name.lower()])
    cells = [table.get(token, ("",))[0] for token in ids]
    lists = [list(filter(None, cell.split(separator))) if kind.endswith("_seq") else [cell] for cell in cells]
    flat, lengths = [value for values in lists for value in values], np.array(list(map(len, lists)))
    if kind.endswith("_seq") and len(ids) * lengths.max(initial=0) > limit:
        raise OverLimit(f"{file.path}: the lists in {name} are too long.", limit=limit)
    try:
        values = vocabulary.encode(flat) if kind.startswith("token") else np.array([float(x or "nan") for x in flat])
    except ValueError as error:
        raise BadFile(f"{file.path}: the column {name} should hold numbers ({error}).", path=file.path) from None
    padded = np.zeros((len(ids), max(1, lengths.max(initial=0))), values.dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded if kind.endswith("_seq") else padded[:, 0]


def _by_load_col(files: Mapping[str, AtomicFile], settings: LogSettings) -> tuple[list[str], dict[str, str]]:
    """The columns that `load_col` names; and those that it only covers, with their files. Its default covers all."""
    chosen = None if settings["load_col"] == {"inter": ["*"]} else settings["load_col"]
    own = {settings["USER_ID_FIELD"].lower(), settings["ITEM_ID_FIELD"].lower(), settings["TIME_FIELD"].lower()}
    named: list[str] = []
    covered: dict[str, str] = {}
    for side in ("user", "item", "inter"):
        wanted = ["*"] if chosen is None else chosen.get(side) or []
        if side in files and wanted == ["*"]:
            covered |= {name: side for name in files[side].types if name not in own}
        elif side in files:
            named += [name for name in wanted if name.lower() in files[side].types.keys() - own]
    return named, covered


class NamedColumns:
    """Finds each name among the events, else among the items, else among the users.

    A column that `load_col` only covers may never be read, so it is left out if it is unusable or very large.
    """

    def __init__(
        self, names: Sequence[str], files: Mapping[str, AtomicFile], settings: LogSettings, by_load_col: bool
    ) -> None:
        self._files, self._separator = files, settings["seq_separator"]
        more, covered = _by_load_col(files, settings) if by_load_col else ([], {})
        asked = {name: self._home(name, settings) for name in [*names, *more]}
        self._homes, self._optional = covered | asked, covered.keys() - asked.keys()
        kinds = {name: files[side].types[name.lower()] for name, side in self._homes.items()}
        self.vocabularies = {name: Vocabulary() for name, kind in kinds.items() if kind.startswith("token")}
        self.readers = {}
        for name in [name for name, side in self._homes.items() if side == "inter"]:
            if kinds[name].endswith("_seq"):
                self._leave_out(name, BadSetting(f"{name} is a list in {files['inter'].path}, not one value."))
            else:
                self.readers[name] = Reader(name, "model", partial(self._read, name))

    def _home(self, name: str, settings: LogSettings) -> str:
        for side in ("inter", "item", "user"):
            if side in self._files and name.lower() in self._files[side].types:
                return side
        present = list(dict.fromkeys(column for file in self._files.values() for column in file.types))
        raise MissingColumn(
            f"{settings.get('model', 'A setting')} reads the column {name}, and {settings['dataset']} has only "
            f"{some(present, 20)}.{suggestion(name, present)} "
            "See --event, --keep and --item-file in `recx convert table`.",
            column=name,
        )

    def _leave_out(self, name: str, error: InputError) -> None:
        if name not in self._optional:
            raise error
        self._homes.pop(name, None)

    def _read(self, name: str, rows: Rows, column: str) -> np.ndarray:
        try:
            return self.vocabularies[name].read(rows, column) if name in self.vocabularies else floats(rows, column)
        except InputError as error:
            self._leave_out(name, error)
            return np.zeros(len(rows.lines))

    def _values(self, data: Dataset, name: str, side: str, progress: Progress) -> np.ndarray:
        if side == "inter":
            values = data.columns[name]
        else:
            ids, vocabulary = getattr(data, f"{side}_tokens")[1:], self.vocabularies.get(name, Vocabulary())
            limit = _MOST_OPTIONAL_CELLS if name in self._optional else math.inf
            values = side_column(self._files[side], side, name, ids, vocabulary, self._separator, limit)
        if name not in self.vocabularies:
            values = as_float32(values, name, SILENT if name in self._optional else progress)
        return values if side == "inter" else np.insert(values, 0, 0, axis=0)

    def add_to(self, data: Dataset, progress: Progress) -> Dataset:
        """`data` already has what `readers` have read."""
        columns = {name: values for name, values in data.columns.items() if name not in self.readers}
        tables = {"inter": columns, "item": dict(data.item_columns), "user": dict(data.user_columns)}
        for name, side in list(self._homes.items()):
            try:
                tables[side][name] = self._values(data, name, side, progress)
            except InputError as error:
                self._leave_out(name, error)
        tokens = {name: vocabulary.tokens for name, vocabulary in self.vocabularies.items() if name in self._homes}
        columns, items, users = tables.values()
        return replace(data, columns=columns, item_columns=items, user_columns=users, column_tokens=tokens)


class ItemTable(TypedDict):
    """Each column has one cell for each id."""

    ids: list[str]
    columns: dict[str, list[Cell]]


def item_table(file: AtomicFile | None, tokens: list[str], settings: LogSettings) -> ItemTable | None:
    """The short columns of an .item file, for the items of a data set. Titles are stored elsewhere."""
    others = (settings["ITEM_ID_FIELD"].lower(), settings["TITLE_FIELD"].lower())
    names = [name for name, kind in file.types.items() if kind != "float_seq" and name not in others] if file else []
    if not file or not names or others[0] not in file.types:
        return None
    rows = file.table(others[0], names)
    table = ItemTable(ids=[token for token in tokens if token in rows], columns={})
    for name, cells in zip(names, zip(*(rows[token] for token in table["ids"]), strict=True), strict=False):
        if sum(map(len, cells)) <= _LONGEST * len(cells):
            is_list = file.types[name] == "token_seq"
            table["columns"][name] = [cell.split(settings["seq_separator"]) if is_list else cell for cell in cells]
    return table

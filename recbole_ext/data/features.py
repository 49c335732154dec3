"""The columns that a model asks for by name. Tokens become codes from 1, with 0 for a blank, and numbers float32."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.columns import Reader, Vocabulary, floats
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import InputError, some, suggestion
from recbole_ext.progress import Progress


def as_float32(values: np.ndarray, name: str, progress: Progress) -> np.ndarray:
    """As in RecBole, a missing number becomes the mean of the others."""
    known = values[np.isfinite(values)]
    if len(known) < values.size:
        progress.warn(f"{values.size - len(known):,} values of {name} are missing, and are replaced by its mean.")
        values = np.where(np.isfinite(values), values, known.mean() if len(known) else 0)
    if np.abs(known).max(initial=0) > 2**24 and (known.astype(np.float32) != known).any():
        progress.warn(f"{name} has large numbers, which models get rounded to float32. Subtract an offset from them.")
    return values.astype(np.float32)


def side_column(
    file: AtomicFile, side: str, name: str, ids: Sequence[str], vocabulary: Vocabulary, separator: str
) -> np.ndarray:
    """A row for each of the users or items. Lists are padded with 0, and a missing number is NaN."""
    kind, table = file.types[name.lower()], file.table(file.id_column(side), [name.lower()])
    cells = [table.get(token, ("",))[0] for token in ids]
    lists = [list(filter(None, cell.split(separator))) if kind.endswith("_seq") else [cell] for cell in cells]
    flat, lengths = [value for values in lists for value in values], np.array(list(map(len, lists)))
    try:
        values = vocabulary.encode(flat) if kind.startswith("token") else np.array([float(x or "nan") for x in flat])
    except ValueError as error:
        raise InputError(f"{file.path}: the column {name} should hold numbers ({error}).") from None
    padded = np.zeros((len(ids), max(1, lengths.max(initial=0))), values.dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded if kind.endswith("_seq") else padded[:, 0]


class NamedColumns:
    """Finds each name among the events, else among the items, else among the users."""

    def __init__(self, names: Sequence[str], files: Mapping[str, AtomicFile], settings: LogSettings) -> None:
        self._files, self._separator = files, settings["seq_separator"]
        self._homes, self._vocabularies, self.readers = {}, {}, {}
        for name in names:
            homes = [side for side in ("inter", "item", "user") if side in files and name.lower() in files[side].types]
            if not homes:
                present = list(dict.fromkeys(column for file in files.values() for column in file.types))
                raise InputError(
                    f"{settings['model']} reads the column {name}, and {settings['dataset']} has only "
                    f"{some(present, 20)}.{suggestion(name, present)}"
                )
            self._homes[name], kind = homes[0], files[homes[0]].types[name.lower()]
            if kind.startswith("token"):
                self._vocabularies[name] = Vocabulary()
            if homes[0] == "inter":
                if kind.endswith("_seq"):
                    raise InputError(f"{name} is a list in {files['inter'].path}, and an event takes only one value.")
                read = self._vocabularies[name].read if kind == "token" else floats
                self.readers[name] = Reader(name, "model", read)

    def add_to(self, data: Dataset, progress: Progress) -> Dataset:
        """`data` already has what `readers` have read."""
        tables = {"inter": dict(data.columns), "item": dict(data.item_columns), "user": dict(data.user_columns)}
        for name, side in self._homes.items():
            if side == "inter":
                values = data.columns[name]
            else:
                ids, vocabulary = getattr(data, f"{side}_tokens")[1:], self._vocabularies.get(name, Vocabulary())
                values = side_column(self._files[side], side, name, ids, vocabulary, self._separator)
            values = values if name in self._vocabularies else as_float32(values, name, progress)
            tables[side][name] = values if side == "inter" else np.insert(values, 0, 0, axis=0)
        tokens = {name: vocabulary.tokens for name, vocabulary in self._vocabularies.items()}
        columns, items, users = tables.values()
        return replace(data, columns=columns, item_columns=items, user_columns=users, column_tokens=tokens)

"""What made a result beside its settings: the data, the files that it came from, and the source of a user's class."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recbole_ext.config.kinds import Mark
from recbole_ext.config.schema import schema_of
from recbole_ext.config.settings import data_folder
from recbole_ext.data.catalogue import available
from recbole_ext.errors import some
from recbole_ext.files import file_digest
from recbole_ext.tasks import RunData
from recbole_ext.user_models.source import edited_files

Digests = dict[str, str]
_ONLY_SHOWN = ("titles", "item_table", "merged_fingerprint", "text_report", "reading")  # No score depends on these.


@dataclass(frozen=True)
class Provenance:
    """SHA-256 digests, by name. A record of the first release has none."""

    inputs: Digests = field(default_factory=dict)  # If these files are unchanged, the data need not be loaded.
    data: Digests = field(default_factory=dict)  # The files may change in ways that leave the data as it was.
    source: Digests = field(default_factory=dict)

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Provenance":
        return cls(**{key: dict(record.get("provenance", {}).get(key, {})) for key in cls.__dataclass_fields__})

    def source_change(self, model: str) -> str | None:
        """The start of a sentence, if the class is no longer as it was."""
        edited = edited_files(model, self.source)
        return f"The source of {model} ({some(edited)}) has changed" if edited else None

    def data_difference(self, other: "Provenance") -> list[str]:
        """The parts that both have, and that differ because the files did. Settings alone can change a part too."""
        if self.inputs == other.inputs:
            return []
        return [name for name in differing(self.data, other.data) if name in self.data and name in other.data]


def differing(old: Digests, new: Digests) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def input_digests(settings: Mapping[str, Any]) -> Digests:
    """Of the data set's files, and of files that settings name. Empty if the data set is not on this machine."""
    name = settings["dataset"]
    if not (folder := available(data_folder(settings["data_path"])).get(name)):
        return {}
    schema = schema_of(settings["model"])
    files = {path.name.removeprefix(name): path for path in sorted(folder.iterdir()) if path.name.startswith(name)}
    named = {*schema.marked(Mark.PATH)} - {*schema.marked(Mark.RESUME)}
    files |= {key: Path(settings[key]) for key in sorted(named) if settings[key]}
    return {key: file_digest(path) for key, path in files.items() if path.is_file()}


def data_digests(data: RunData) -> Digests:
    """Of every part of the data, with the times, text vectors, features and columns that its fingerprint leaves out."""
    arrays, texts = data.stored()
    found = {}
    for name, array in arrays.items():
        digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view("u1").data)
        found[name] = digest.hexdigest()
    encoded = {name: json.dumps(value, sort_keys=True) for name, value in texts.items() if name not in _ONLY_SHOWN}
    return found | {name: hashlib.sha256(text.encode()).hexdigest() for name, text in encoded.items()}

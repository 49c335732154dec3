"""What made a result beside its settings: the data, the files that it came from, and the source of a user's class."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import data_folder
from recbole_ext.data.catalogue import available
from recbole_ext.errors import some
from recbole_ext.files import file_digest
from recbole_ext.tasks import RunData, schema_of, task_of, users_classes
from recbole_ext.user_models.source import edited_files, source_digests

Digests = dict[str, str]


@dataclass(frozen=True)
class Provenance:
    """SHA-256 digests, by name."""

    inputs: Digests = field(default_factory=dict)  # If these files are unchanged, the data need not be loaded.
    data: Digests = field(default_factory=dict)  # The files may change in ways that leave the data as it was.
    source: Digests = field(default_factory=dict)

    def source_change(self, model: str) -> str | None:
        """The start of a sentence, if the class is no longer as it was."""
        edited = [f"{name} ({some(files)})" for name, files in edited_files(model, self.source).items()]
        return f"The source of {' and '.join(edited)} has changed" if edited else None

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


def data_digests(arrays: Mapping[str, Any], texts: Mapping[str, Any]) -> Digests:
    found = {}
    for name, array in arrays.items():
        digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view("u1").data)
        found[name] = digest.hexdigest()
    return found | {key: hashlib.sha256(json.dumps(x, sort_keys=True).encode()).hexdigest() for key, x in texts.items()}


def provenance_of(settings: Mapping[str, Any], data: RunData, inputs: Digests) -> Provenance:
    """`inputs` are from before the data was loaded, so that a file that changed in the meantime counts as changed.

    Every part of the data has a digest: also the times, text vectors and columns that its fingerprint leaves out.
    """
    (arrays, texts), unscored = data.stored(), task_of(settings["model"]).unscored
    parts = data_digests(arrays, {name: value for name, value in texts.items() if name not in unscored})
    inputs = inputs or input_digests(settings)  # After a download.
    return Provenance(inputs, parts, source_digests(users_classes(settings)))

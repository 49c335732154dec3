"""A tuning folder: its record of what is searched, and Optuna's journal of the trials."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, Settings, keeping_choices
from recbole_ext.errors import BadSetting, Damaged, NoData, Stale, Unsupported, WriteFailed, some
from recbole_ext.files import write_json
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import read_record, reading
from recbole_ext.runs.migrate import FORMAT
from recbole_ext.runs.provenance import Provenance, input_digests, provenance_of
from recbole_ext.studies.tuning.spaces import Space, as_given, search_space
from recbole_ext.tasks import schema_of, task_of

RECORD, BEST, JOURNAL = "tuning.json", "best.yaml", "trials.log"
STUDY_NAME = "recx"
Data = tuple[str, Provenance]  # Its fingerprint, and what it was made from.


class _Journal(JournalFileBackend):
    """A text file, which works on a shared disk too, where SQLite's locks do not."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), JournalFileOpenLock(str(path)))
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        try:
            super().append_logs(logs)
        except OSError as error:
            advice = "Finished trials are kept. Make room, and run the same command again."
            raise WriteFailed(f"Could not write {self._path}: {error.strerror}.", advice, path=self._path) from error


def _storage(path: Path) -> JournalStorage:
    """Reading needs no lock and no right to write, and skips a last line that was written only in part."""
    try:
        return JournalStorage(_Journal(path))
    except (ValueError, LookupError, TypeError) as error:
        advice = "Delete the line that is no whole JSON object, and all after it; or use another --output."
        raise Damaged(f"{path} is damaged.", advice, path=path) from error


def open_journal(path: Path, progress: Progress) -> JournalStorage:
    """Call this with the folder locked. It clears away what a killed search has left."""
    storage, content = _storage(path), path.read_bytes()
    if torn := content.rpartition(b"\n")[2]:
        progress.warn(f"The last record in {path} was cut short, and is dropped. Its trial is tried again.")
        os.truncate(path, len(content) - len(torn))
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
    return storage


def is_one(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def check_tunable(settings: Settings) -> None:
    if settings.get("engine") == "flower":
        raise Unsupported("Tuning runs on the local engine. Tune there, and train the best settings with Flower.")
    if not settings["eval_step"]:
        raise BadSetting("Tuning needs validation cases, and an eval_step above 0.")


def data_now(settings: Settings, progress: Progress = SILENT) -> Data:
    inputs, data = input_digests(settings), task_of(settings["model"]).load_data(settings, progress)
    if not data.counts()["valid_cases"]:
        raise NoData("Tuning needs validation cases, and this split has none.")
    return data.fingerprint(), provenance_of(settings, data, inputs)


def record(folder: Path) -> dict[str, Any]:
    return read_record(folder / RECORD)


def space_of(folder: Path, settings: Settings, layers: Sequence[Layer], own: Layer | None) -> Space:
    """What is searched. A search that began under another default space keeps that."""
    if own is None and is_one(folder) and (stored := record(folder)).get("keeps_space"):
        return {key: optuna.distributions.json_to_distribution(text) for key, text in stored["space"].items()}
    return search_space(settings, layers, own)


def _described(settings: Settings, space: Space) -> dict[str, Any]:
    machine = schema_of(settings["model"]).marked(Mark.MACHINE)
    kept = {key: value for key, value in settings.items() if key not in machine}
    ranges = {key: optuna.distributions.distribution_to_json(kind) for key, kind in space.items()}
    return json.loads(json.dumps({"format": FORMAT, "settings": kept, "space": ranges}))


def create(folder: Path, settings: Settings, space: Space, data: Data) -> None:
    """`defaults` would hold the fields of `Pinned` layers, and `withdrawn` the numbers of trials that do not count."""
    more = {"data_fingerprint": data[0], "provenance": asdict(data[1]), "defaults": [], "withdrawn": []}
    write_json(folder / RECORD, _described(settings, space) | more | {"scores_blends": True})


def check(folder: Path, settings: Settings, space: Space, data: Data | None = None) -> Provenance:
    """An earlier search must have the same settings, space and source, and the same data if that is given."""
    with reading(folder / RECORD):
        before, then = (stored := record(folder))["settings"], Provenance(**stored["provenance"])
        now = _described(keeping_choices(settings, settings | before, schema_of(settings["model"])), space)
        changed = [key for key, value in before.items() if now["settings"].get(key, value) != value and key != "preset"]
        if data and ((parts := then.data_difference(data[1])) or data[0] != stored["data_fingerprint"]):
            changed.append("version of the data" + (f" ({some(parts)})" if parts else ""))
        changed += ["space"] if stored["space"] != now["space"] else []
    if edited := then.source_change(settings["model"]):
        advice = "Undo the change, delete that folder, or use another --output."
        raise Stale(f"{edited} since the search in {folder} began.", advice, what="source")
    if changed:
        advice = "Use another --output, or delete that folder."
        raise Stale(f"{folder} holds a search with another {changed[0]}.", advice, what=changed[0])
    return then


def counted(study: optuna.Study, folder: Path) -> list[optuna.trial.FrozenTrial]:
    """An interrupted or repeated trial does not count. The study has a mark for it, such as `repeated 7`."""
    withdrawn = {*record(folder)["withdrawn"], *(int(mark.split()[1]) for mark in study.user_attrs)}
    return [trial for trial in study.trials if trial.state.is_finished() and trial.number not in withdrawn]


def summary(folder: Path) -> dict[str, Any]:
    """What `recx tune --json` prints. `best` is None until a trial is complete. Nothing is written."""
    with reading(folder / RECORD):
        metric = record(folder)["settings"]["valid_metric"].lower()
    rows, best = [], None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if (folder / JOURNAL).exists() and STUDY_NAME in optuna.get_all_study_names(storage := _storage(folder / JOURNAL)):
        trials = counted(study := optuna.load_study(study_name=STUDY_NAME, storage=storage), folder)
        rows = [{"settings": as_given(t), "state": t.state.name.lower(), "valid": t.value} for t in trials]
        if any(row["state"] == "complete" for row in rows):
            best = {"settings": as_given(study.best_trial), "valid": study.best_value}
    return {"metric": metric, "best": best, "file": str(folder / BEST), "trials": rows}

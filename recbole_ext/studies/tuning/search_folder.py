"""A tuning folder: its record of what is searched, and Optuna's journal of the trials."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from recbole_ext.config import kinds
from recbole_ext.config.kinds import Mark
from recbole_ext.config.schema import schema_of
from recbole_ext.config.settings import Settings
from recbole_ext.errors import InputError, RecxError, some
from recbole_ext.files import write_json
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import read_record, reading
from recbole_ext.runs.provenance import Provenance, data_digests, input_digests
from recbole_ext.studies.tuning.spaces import Space, as_given
from recbole_ext.tasks import task_of
from recbole_ext.user_models.source import source_digests

FORMAT = 1
RECORD, BEST, JOURNAL = "tuning.json", "best.yaml", "trials.log"
STUDY_NAME = "recx"
_DATA = "version of the data"
Data = tuple[str, Provenance]  # Its fingerprint, and what it was made from.


class _NoLock:
    """The search holds its folder's lock, which ends with the process. Optuna's own lock file would outlive it."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _Backend(JournalFileBackend):
    def __init__(self, path: Path) -> None:
        lock: Any = _NoLock()
        super().__init__(str(path), lock)
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        try:
            super().append_logs(logs)
        except OSError as error:
            advice = "Finished trials are kept. Make room, and run the same command again."
            raise RecxError(f"Could not write {self._path}: {error.strerror}. {advice}") from error


def _whole_lines(path: Path) -> tuple[bytes, bytes]:
    """The journal's whole lines, and a last one that was written only in part."""
    content = path.read_bytes() if path.exists() else b""
    *lines, torn = content.split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            json.loads(line)["op_code"]
        except (ValueError, LookupError, TypeError):
            advice = "Delete that line and all after it to go on from the earlier trials, or use another --output."
            raise InputError(f"{path} is damaged at line {number}. {advice}") from None
    return content.removesuffix(torn), torn


@contextmanager
def read_journal(path: Path) -> Iterator[JournalStorage]:
    """A copy, which needs no lock and no right to write."""
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_bytes(_whole_lines(path)[0])
        yield JournalStorage(_Backend(copy))


def open_journal(path: Path, progress: Progress) -> JournalStorage:
    """Call this with the folder locked. A last line that was written only in part is dropped."""
    whole, torn = _whole_lines(path)
    if torn:
        progress.warn(f"The last record in {path} was cut short, and is dropped. Its trial is tried again.")
        os.truncate(path, len(whole))
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)  # An earlier release may have left it.
    return JournalStorage(_Backend(path))


def is_one(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def record(folder: Path) -> dict[str, Any]:
    return read_record(folder / RECORD, FORMAT)


def check_tunable(settings: Settings) -> None:
    if task_of(settings["model"]).federated and settings["engine"] == "flower":
        raise InputError("Tuning runs on the local engine. Tune there, and train the best settings with Flower.")
    if not settings["eval_step"]:
        raise InputError("Tuning needs validation cases, and an eval_step above 0.")


def data_now(settings: Settings, progress: Progress = SILENT) -> Data:
    inputs, data = input_digests(settings), task_of(settings["model"]).load_data(settings, progress)
    if not data.counts()["valid_cases"]:
        raise InputError("Tuning needs validation cases, and this split has none.")
    made = Provenance(inputs or input_digests(settings), data_digests(data), source_digests(settings["model"]))
    return data.fingerprint(), made


def _described(settings: Settings, space: Space) -> dict[str, Any]:
    machine = schema_of(settings["model"]).marked(Mark.MACHINE)
    kept = {key: value for key, value in settings.items() if key not in machine}
    ranges = {key: optuna.distributions.distribution_to_json(kind) for key, kind in space.items()}
    return json.loads(json.dumps({"format": FORMAT, "settings": kept, "space": ranges}))


def create(folder: Path, settings: Settings, space: Space, data: Data) -> None:
    more = {"settings_version": kinds.SETTINGS_VERSION, "provenance": asdict(data[1])}
    write_json(folder / RECORD, _described(settings | {_DATA: data[0]}, space) | more)


def check(folder: Path, settings: Settings, space: Space, data: Data | None = None) -> Provenance:
    """An earlier search must have the same settings, space and source, and the same data if that is given."""
    now, machine = _described(settings, space), schema_of(settings["model"]).marked(Mark.MACHINE)
    with reading(folder / RECORD):
        before, then = (stored := record(folder))["settings"], Provenance.of(stored)
        now["settings"][_DATA] = data[0] if data else before.get(_DATA)
        changed = [key for key, value in before.items() if key not in machine and now["settings"].get(key) != value]
        if data and (parts := then.data_difference(data[1])):
            changed.append(f"{_DATA} ({some(parts)})")
        if edited := then.source_change(settings["model"]):
            advice = "Undo the change, delete that folder, or use another --output."
            raise InputError(f"{edited} since the search in {folder} began. {advice}")
        if changed or stored["space"] != now["space"]:
            what = (changed or ["space"])[0]
            raise InputError(
                f"{folder} holds a search with another {what}. Use another --output, or delete that folder."
            )
    return then


def counted(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """An interrupted or repeated trial does not count. The first release marked the trial itself."""
    marks = study.user_attrs
    finished = (trial for trial in study.trials if trial.state.is_finished() and "interrupted" not in trial.user_attrs)
    return [t for t in finished if f"interrupted {t.number}" not in marks and f"repeated {t.number}" not in marks]


def summary(folder: Path) -> dict[str, Any]:
    """What `recx tune --json` prints. `best` is None until a trial is complete. Nothing is written."""
    with reading(folder / RECORD):
        metric = record(folder)["settings"]["valid_metric"].lower()
    rows, best = [], None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with read_journal(folder / JOURNAL) as storage:
        if STUDY_NAME in optuna.get_all_study_names(storage):
            study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
            rows = [{"settings": as_given(t), "state": t.state.name.lower(), "valid": t.value} for t in counted(study)]
            if any(row["state"] == "complete" for row in rows):
                best = {"settings": as_given(study.best_trial), "valid": study.best_value}
    return {"metric": metric, "best": best, "file": str(folder / BEST), "trials": rows}

"""What resuming a run has to do. Finding that out changes no file, so that a refusal loses nothing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

from recbole_ext.errors import BadSetting, Damaged, Stale
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run, reading


def _check(path: Path) -> dict[str, str]:
    """Returns a safetensors file's metadata. Opening one checks its size against its header, and reads no tensor."""
    with reading(path):
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "np") as file:
                return file.metadata()
        json.loads(path.read_bytes()) if path.suffix == ".json" else path.stat()
    return {}


def _broken(run: Run, stored: Mapping[str, Any]) -> list[Path]:
    """The files that can be made again, and that are damaged, or missing from a finished run."""
    needed = [run.best_file, *(run.folder / names[0] for key, names in run.task.stages.items() if stored[key])]
    found = []
    for path in run.derived_files():
        try:
            if path.exists() or (run.result_file.exists() and (path in needed or run.has(path))):
                _check(path)
        except Damaged:
            found.append(path)
    return found


def outdated_files(run: Run, settings: Mapping[str, Any], progress: Progress) -> list[Path] | None:
    """The files to remove before the run goes on with these settings. None if it is finished and whole."""
    stored, task, unit = run.settings(), run.task, run.task.step_key
    for path in filter(run.has, run.input_files()):
        if path != run.settings_file:
            _check(path)
    if warning := run.unchecked():
        progress.warn(warning)
    changed = {key for key in settings if settings[key] != stored.get(key)}
    longer, broken = bool(changed & {unit, "stopping_step"}), _broken(run, stored)
    edited = run.provenance().source_change(settings["model"])
    if run.result_file.exists() and not (longer or broken or changed & task.stages.keys()):
        if edited:
            progress.warn(f"{edited} since {run.folder} was trained. This is the result of the earlier source.")
        return None
    task.require_resumable(run)
    if run.last_file.exists() or run.result_file.exists():
        if settings[unit] < (done := len(json.loads(_check(run.last_file)["state"])["history"])):
            text = f"{run.folder} has already trained {done} {unit}, so {unit} cannot be {settings[unit]}."
            raise BadSetting(text, invalid=[unit])
        if edited:
            raise Stale(f"{edited} since {run.folder} was trained. Undo the change, or train a new run.", what="source")
    elif run.best_file.exists():
        progress.warn(f"{run.last_file} is missing, so training begins again from the start.")
    for path in broken:
        progress.warn(f"{path} is {'damaged' if path.exists() else 'missing'}, and will be made again.")
    # More steps may move the best one, which sets the length of the later stages. So may training from the start.
    stages = [run.folder / name for names in task.stages.values() for name in names]
    return [run.result_file, *(stages if longer or not run.last_file.exists() else []), *broken]

"""The one life cycle, which takes a run of any task from wherever it stands to its result.

Under torchrun all ranks make the same calls, and rank 0 writes and reports.

"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors

from recbole_ext import distributed, machine
from recbole_ext.config.settings import Settings, keeping_choices
from recbole_ext.errors import BadSetting, Damaged, InputError, NotFound, RecxError, Stale
from recbole_ext.io.dataset_files import check_name
from recbole_ext.progress import CURRENT, SILENT, Progress
from recbole_ext.runs.folder import Run, locked, reading
from recbole_ext.runs.provenance import Digests, input_digests, provenance_of
from recbole_ext.runs.trackers import Trackers
from recbole_ext.tasks import RunData, schema_of, task_of, trust, users_classes
from recbole_ext.user_models.source import source_digests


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
        state = json.loads(_check(run.last_file)["state"])
        if settings[unit] < (done := len(state["history"]) + ("position" in state)):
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


def rank_zero_progress(progress: Progress) -> Progress:
    return SILENT if distributed.rank() else progress


def create_run(settings: Settings, output: str | Path | None) -> Run:
    check_name(settings["dataset"])
    distributed.on_rank_zero(lambda: trust(settings))
    return distributed.on_rank_zero(lambda: Run.create(settings, Path(output) if output else None))


@contextmanager
def _writing(run: Run) -> Iterator[None]:
    with ExitStack() as lock:
        distributed.on_rank_zero(lambda: lock.enter_context(locked(run.folder)))
        yield


def _store(run: Run, settings: Settings, data: RunData, inputs: Digests, outdated: Sequence[Path], threads: int) -> int:
    """Returns the run's threads. They are a whole machine's, so another number of ranks divides the same total."""
    for path in outdated:
        path.unlink(missing_ok=True)
    if not run.manifest_file.exists():
        run.save_data(settings, data, threads * distributed.local_size(), provenance_of(settings, data, inputs))
    elif run.last_file.exists():
        run.save_records(settings)
    else:  # Until the first checkpoint nothing depends on the source, so a class that failed may be corrected.
        provenance = replace(run.provenance(), source=source_digests(users_classes(settings)))
        run.save_records(settings, provenance=asdict(provenance))
    return int(run.manifest["threads"])


def _data(run: Run, settings: Settings, progress: Progress) -> Any:
    """Rank 0 loads the data of a new run. The other ranks map it from the run's folder."""
    task, data = task_of(settings["model"]), None
    with distributed.synchronised_errors():
        if not run.settings_file.exists():
            raise NotFound(f"Rank {distributed.rank()} does not find {run.folder}. All hosts must share it.")
        if not distributed.rank() and not run.manifest_file.exists():
            data = task.load_data(settings, progress)
            if distributed.size() > 1:
                run.write_data(settings, data)
    with distributed.synchronised_errors():
        return run.data(task.Data) if data is None else data


def _complete(run: Run, settings: Any, progress: Trackers, outdated: Sequence[Path], score: bool) -> dict[str, Any]:
    """A new run and a resumed one are the same here. No file changes until nothing has refused."""
    import torch  # It takes seconds, so the run's folder is made first.

    from recbole_ext.runs.checkpoint import save_weights
    from recbole_ext.runs.environment import advice_on_failure, choose_device, device_facts, repeatable

    task = task_of(settings["model"])
    with distributed.synchronised_errors():
        device = choose_device(settings)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        progress.note(f"Training on the GPU {torch.cuda.get_device_name(device)}.")
    inputs = distributed.on_rank_zero(lambda: {} if run.manifest_file.exists() else input_digests(settings))
    data = _data(run, settings, progress)
    settings = task.settled(settings, data)
    with distributed.synchronised_errors(), advice_on_failure(settings):
        job = task.job(run, settings, data, device, progress)
    threads = distributed.on_rank_zero(lambda: _store(run, settings, data, inputs, outdated, torch.get_num_threads()))
    distributed.on_rank_zero(lambda: progress.start(settings))
    for note in data.notes():
        progress.note(note)
    if not job.schedule.validates:
        progress.warn("Nothing is validated, so training runs to its end and keeps the last weights.")
    deterministic = settings["reproducibility"] and device.type == "cpu"
    with (
        closing(job),
        advice_on_failure(settings),
        repeatable(max(1, threads // distributed.local_size()), deterministic),
    ):
        state = job.fit()
        result: dict[str, Any] = {key: settings[key] for key in ("model", "dataset", "seed")}
        result |= {
            "counts": data.counts(),
            "valid": state.history[state.best_epoch - 1]["valid"],
            "best_step": state.best_epoch,
        }
        if not score:
            return result | {"valid": job.validation(state)}
        # A crash may have come after the last checkpoint was written, and before the best one was.
        distributed.on_rank_zero(lambda: save_weights(run.best_file, state.best_weights))
        state.best_weights = {}  # They may hold every client's state.
        result |= job.scores(state) | device_facts(device)
    result |= {"data_fingerprint": data.fingerprint(), "history": state.history}
    result["peak_memory_mb"] = max(machine.peak_memory_mb(), result.get("peak_memory_mb", 0))
    return distributed.on_rank_zero(lambda: run.save_result(result))  # Times and memory differ between ranks.


@contextmanager
def _reporting(run: Run, settings: Settings, progress: Progress) -> Iterator[Trackers]:
    trackers, token = Trackers(progress, run, settings), CURRENT.set(progress)
    try:
        with machine.kernels_of(settings):
            yield trackers
    finally:
        CURRENT.reset(token)
        trackers.close()


def train_new_run(run: Run, progress: Progress, score: bool = True) -> dict[str, Any]:
    """Without `score` the run stays unfinished, and the result has only what training and validation give.

    A run that is refused before its first checkpoint, or fails before it stores its data, leaves no folder.
    """
    with _writing(run):
        try:
            with _reporting(run, settings := distributed.on_rank_zero(run.settings), progress) as trackers:
                return _complete(run, settings, trackers, (), score)
        except RecxError as error:
            if not distributed.rank():
                kept = [run.last_file, *run.derived_files()] if isinstance(error, InputError) else [run.manifest_file]
                if not any(map(Path.exists, kept)):
                    run.discard()
            raise


def resume_run(run: Run, settings: Any, progress: Progress) -> dict[str, Any]:
    """`settings` are the run's own, with changes only to keys that a resumed run may change."""
    settings = keeping_choices(settings, distributed.on_rank_zero(run.settings), schema_of(settings["model"]))
    if (outdated := distributed.on_rank_zero(lambda: outdated_files(run, settings, progress))) is None:
        progress.note(f"{run.folder} is already finished.")
        warnings = run.task.warnings(result := run.result())
    else:
        with _writing(run), _reporting(run, settings, progress) as trackers:
            warnings = (result := _complete(run, settings, trackers, outdated, True))["warnings"]
    for warning in warnings:
        progress.warn(warning)
    return result

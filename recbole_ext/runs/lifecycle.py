"""The one life cycle, which takes a run of any task from wherever it stands to its result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from recbole_ext import distributed, machine
from recbole_ext.config.schema import RunSettings
from recbole_ext.files import write_json
from recbole_ext.progress import Progress
from recbole_ext.runs import environment
from recbole_ext.runs.checkpoint import State, save_weights
from recbole_ext.runs.environment import choose_device, repeatable
from recbole_ext.runs.folder import FORMAT, Run, reading
from recbole_ext.runs.provenance import Provenance, data_digests, input_digests
from recbole_ext.tasks import Job, RunData, class_named, task_of
from recbole_ext.user_models.source import source_digests


def _provenance(run: Run, settings: RunSettings) -> Provenance:
    """Taken before the data is loaded, so that a file that changes in the meantime counts as changed."""
    made = run.provenance() if run.manifest_file.exists() else Provenance(input_digests(settings))
    # Until the first checkpoint nothing depends on the source, so a class that failed may be corrected.
    return made if run.last_file.exists() else replace(made, source=source_digests(settings["model"]))


def _store(run: Run, settings: RunSettings, data: RunData, made: Provenance) -> int:
    """Returns the run's threads. They are a whole machine's, so another number of ranks divides the same total."""
    if not run.manifest_file.exists():
        made = replace(made, inputs=made.inputs or input_digests(settings), data=data_digests(data))  # A download.
        run.save_data(data, torch.get_num_threads() * distributed.local_size(), made)
    elif made != run.provenance():
        run.save_provenance(made)
    with reading(run.manifest_file):
        return int(run.manifest()["threads"])


def _result(settings: RunSettings, data: RunData, state: State, device: torch.device, scores: Any) -> dict[str, Any]:
    shared = {
        "valid": scores["valid"] if "blend" in scores else state.history[state.best_epoch - 1]["valid"],
        "counts": scores.get("counts") or data.counts(),  # Real sites count their own data.
        "data_fingerprint": data.fingerprint(),
        "best_step": state.best_epoch,
        "device": device.type,
        "threads": torch.get_num_threads(),
        "history": state.history,
        "peak_memory_mb": max(machine.peak_memory_mb(), scores.get("peak_memory_mb", 0)),
    }
    if device.type == "cuda":
        shared |= {"gpu": torch.cuda.get_device_name(device)}
        shared |= {"peak_gpu_memory_mb": round(torch.cuda.max_memory_allocated(device) / 2**20, 1)}
    return {"format": FORMAT, **{key: settings.get(key) for key in ("model", "dataset", "seed")}, **scores, **shared}


def complete(
    run: Run, settings: RunSettings, progress: Progress, reopen: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """A new run and a resumed one are the same here. No file changes, by `reopen` either, until nothing has refused."""
    task = task_of(settings["model"])
    with distributed.synchronised_errors():
        device = choose_device(settings)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    made = distributed.on_rank_zero(lambda: _provenance(run, settings))
    data = distributed.on_rank_zero(
        lambda: run.data(task.Data) if run.manifest_file.exists() else task.load_data(settings, progress)
    )
    with distributed.synchronised_errors(), environment.advice_on_failure(settings):
        job: Job = class_named(task.job_class)(run, settings, data, device, progress)
    distributed.on_rank_zero(reopen)
    threads = max(1, distributed.on_rank_zero(lambda: _store(run, settings, data, made)) // distributed.local_size())
    for note in data.notes():
        progress.note(note)
    if not job.schedule.validates:
        progress.warn("Nothing is validated, so training runs to its end and keeps the last weights.")
    with (
        environment.advice_on_failure(settings),
        repeatable(threads, settings["reproducibility"] and device.type == "cpu"),
    ):
        state = job.fit()
        # A crash may have come after the last checkpoint was written, and before the best one was.
        distributed.on_rank_zero(lambda: save_weights(run.best_file, state.best_weights))
        state.best_weights = {}  # They may hold every client's state.
        result = _result(settings, data, state, device, job.scores(state))
    distributed.on_rank_zero(lambda: write_json(run.result_file, result))
    return distributed.on_rank_zero(lambda: result)  # Times and memory differ between ranks.

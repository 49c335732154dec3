"""Trains a study's runs, each in a process of its own, so that no crash or leak reaches the others."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

import pebble

from recbole_ext.errors import RecxError
from recbole_ext.progress import Progress, Relay
from recbole_ext.runs.folder import Run
from recbole_ext.runs.lifecycle import create_run, resume_run, train_new_run
from recbole_ext.studies.plan import Job, Search
from recbole_ext.tasks import trust

# torch._dynamo comes with the first optimiser.
_PRELOADED = ["recbole_ext.next_item.job", "torch._dynamo", __name__, "recbole_ext.studies.preload"]
_reports: Any  # In a worker: the queue to the parent.


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _start_worker(reports: Any, at_once: int, environment: dict[str, str]) -> None:
    import torch

    global _reports
    _reports = reports
    gc.freeze()  # A collection would otherwise walk, and so copy, every object of the fork server.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # End at once, also inside a kernel.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()  # The fork server has the environment of the first study that it served.
    os.environ.update(environment)
    if at_once > 1 and "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // at_once))


def _take_gpu(slot: int) -> None:
    """The jobs that run at once have different slots. With more slots than GPUs, some share one."""
    import torch

    if (count := torch.cuda.device_count()) > 1:  # Counting them does not start CUDA, so it still reads the variable.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[slot % count] if any(visible) else str(slot % count)


def _work(job: Job | Search, index: int, slot: int) -> str | None:
    """Returns why the job failed, if it did."""
    _take_gpu(slot)
    _reports.put((index, "started", None))
    progress = Relay(lambda report: _reports.put((index, *report)))
    try:
        if isinstance(job, Search):
            job.run(progress)
        elif Run(job.folder).settings_file.exists():
            trust(job.settings)
            resume_run(Run.open(job.folder), job.settings, progress)
        else:
            train_new_run(create_run(job.settings, job.folder), progress)
    except Exception as error:
        return str(error) if isinstance(error, RecxError) else f"{type(error).__name__}: {error}"
    return None


def run_jobs(jobs: Sequence[Job | Search], at_once: int, progress: Progress) -> dict[str, str]:
    """Returns why each run that failed did so, by its title."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(_PRELOADED)
    reports, failures, left = context.SimpleQueue(), {}, len(jobs)
    pool = pebble.ProcessPool(min(at_once, left), 1, _start_worker, [reports, at_once, dict(os.environ)], context)
    futures: list[Any] = []

    def start_next(slot: int) -> None:
        if (index := len(futures)) < len(jobs):
            futures.append(pool.schedule(_work, [jobs[index], index, slot]))
            futures[index].add_done_callback(lambda _: reports.put((index, "ended", slot)))

    try:
        for slot in range(min(at_once, left)):
            start_next(slot)
        while left:
            index, kind, text = reports.get()
            job, left = jobs[index], left - (kind == "ended")
            if kind == "started":
                progress.note(
                    f"{'Search' if isinstance(job, Search) else 'Run'} {index + 1} of {len(jobs)}: {job.title}"
                )
            elif kind in ("note", "warn"):
                getattr(progress, kind)(f"  {job.title}: {text}" if at_once > 1 else f"  {text}")
            elif kind == "ended":
                start_next(text)
                crash = futures[index].exception()
                if text := f"Its process ended with status {crash.exitcode}." if crash else futures[index].result():
                    failures[job.title] = text
                    progress.warn(f"{job.title} failed. {text}")
    finally:
        pool.stop()
        pool.join()
    return failures

"""Trains a study's runs, each in a process of its own, so that no crash or leak reaches the others."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from recbole_ext.errors import RecxError
from recbole_ext.progress import Progress, Relay
from recbole_ext.runs.folder import Run
from recbole_ext.runs.lifecycle import create_run, resume_run, train_new_run
from recbole_ext.studies.plan import Job, Search
from recbole_ext.user_models import importing

# torch._dynamo comes with the first optimiser.
_PRELOADED = ["recbole_ext.next_item.job", "torch._dynamo", __name__, "recbole_ext.studies.preload"]


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work(job: Job | Search, jobs: int, environment: dict[str, str], pipe: Connection) -> None:
    import torch

    gc.freeze()  # A collection would otherwise walk, and so copy, every object of the fork server.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()  # The fork server has the environment of the first study that it served.
    os.environ.update(environment)
    if jobs > 1 and "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // jobs))
    try:
        if isinstance(job, Search):
            job.run(Relay(pipe.send))
        elif Run(job.folder).settings_file.exists():
            importing.trust(job.settings["model"])
            resume_run(Run.open(job.folder), job.settings, Relay(pipe.send))
        else:
            train_new_run(create_run(job.settings, job.folder), Relay(pipe.send))
    except Exception as error:
        pipe.send(("failed", str(error) if isinstance(error, RecxError) else f"{type(error).__name__}: {error}"))


def run_jobs(jobs: Sequence[Job | Search], at_once: int, progress: Progress) -> dict[str, str]:
    """Returns why each run that failed did so, by its title."""
    context: Any = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    waiting, failures = list(reversed(jobs)), {}
    running: dict[Any, tuple[Job | Search, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job, (pipe, their_end) = waiting.pop(), context.Pipe(duplex=False)
                kind = "Search" if isinstance(job, Search) else "Run"
                progress.note(f"{kind} {len(jobs) - len(waiting)} of {len(jobs)}: {job.title}")
                process = context.Process(target=_work, args=(job, at_once, dict(os.environ), their_end))
                process.start()
                their_end.close()
                running[pipe] = job, process
            ready: list[Any] = wait(list(running))
            for pipe in ready:
                job, process = running[pipe]
                try:
                    kind, text = pipe.recv()
                except EOFError:
                    process.join()
                    del running[pipe]
                    if not process.exitcode:
                        continue
                    kind, text = "failed", f"Its process ended with status {process.exitcode}."
                if kind == "failed":
                    failures[job.title] = text
                    progress.warn(f"{job.title} failed. {text}")
                elif kind in ("note", "warn"):
                    getattr(progress, kind)(f"  {job.title}: {text}" if at_once > 1 else f"  {text}")
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
    return failures

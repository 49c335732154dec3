"""Takes a study from wherever it stands to its end: first its searches, and then its runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recbole_ext.config.settings import Layer
from recbole_ext.progress import SILENT, Progress
from recbole_ext.studies import rehearsal, study_file
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.plan import Job, plan
from recbole_ext.studies.runner import run_jobs
from recbole_ext.studies.staleness import is_finished, refuse_another_budget, refuse_stale_runs


@dataclass(frozen=True)
class Study:
    """The arguments of `recx study`."""

    name: str
    output: Path | None
    layers: Sequence[Layer]
    only: dict[str, Sequence[Any]]
    shard: slice

    def _checked(self, progress: Progress, may_download: bool) -> tuple[StudyFolder, list[Job], list[Job]]:
        """The folder, the runs of all shards, and those of this shard that are not finished."""
        folder, planned = plan(self.name, self.output, self.layers, self.only, progress, may_download)
        folder.check_place()
        refuse_another_budget(folder, planned)
        refuse_stale_runs(folder, planned, progress)
        waiting = [job for job in planned[self.shard] if not is_finished(job)]
        rehearsal.require_data(waiting)
        return folder, planned, waiting

    def dry_run(self, progress: Progress) -> list[dict[str, Any]]:
        """The searches and the runs. It changes nothing."""
        _, planned, waiting = self._checked(progress, may_download=False)
        jobs = planned[self.shard]
        rehearsal.rehearse(waiting, progress)
        searches = {
            job.awaits.folder: f"{job.awaits.title}, {job.awaits.trials} trials" for job in waiting if job.awaits
        }
        rows = [{"run": title, "folder": str(folder), "finished": False} for folder, title in searches.items()]
        unfinished = {job.folder for job in waiting}
        return rows + [
            {"run": job.title, "folder": str(job.folder), "finished": job.folder not in unfinished} for job in jobs
        ]

    def run(self, at_once: int | None, progress: Progress) -> tuple[StudyFolder, dict[str, Any]]:
        """Returns the folder, and a summary. `at_once` is how many runs may train at a time."""
        folder, planned, waiting = self._checked(progress, may_download=True)
        jobs = planned[self.shard]
        at_once = at_once or min(study_file.read(study_file.find(self.name)).get("jobs", 1), os.cpu_count() or 1)
        folder.save()
        progress.note(
            f"Study folder: {folder.path}. {len(jobs) - len(waiting)} of {len(jobs)} runs are already finished."
        )
        failures: dict[str, str] = {}
        if searches := list({job.awaits.folder: job.awaits for job in waiting if job.awaits}.values()):
            first = (self.shard.start or 0) % len(searches)  # Shards begin with different searches.
            failures = run_jobs(searches[first:] + searches[:first], at_once, progress)
            waiting = self._checked(SILENT, may_download=True)[2]
        ready = [job for job in waiting if not job.awaits]
        failed = run_jobs(ready, at_once, progress)
        summary = {"folder": str(folder.path), "trained": len(ready) - len(failed), "failed": failures | failed}
        left, own = set(folder.unfinished()), {job.folder for job in planned}
        given_up = len(failed) + len(waiting) - len(ready)  # If more are left, other shards are still at work.
        complete = len(left & own) <= given_up and bool(own - left)
        return folder, summary | {"unfinished": len(left), "complete": complete}

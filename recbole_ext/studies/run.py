"""Takes a study from wherever it stands to its end, or finds its faults in a dry run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recbole_ext.config.properties import files_in
from recbole_ext.config.settings import Layer, named_in
from recbole_ext.data import catalogue
from recbole_ext.data.catalogue import available, locate
from recbole_ext.errors import BadArgument, BadSetting, InputError, NoData, some
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import Run
from recbole_ext.studies import spec
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.plan import Job, plan
from recbole_ext.studies.runner import run_jobs
from recbole_ext.studies.staleness import is_finished, refuse_another_budget, refuse_stale_runs
from recbole_ext.tasks import all_tasks, task_of

_SHORTLIST, _OF_NEXT_ITEMS = "shortlist", "shortlist-next-item"


def _is_here(job: Job) -> bool:
    return job.settings["dataset"] in available(Path(job.settings["data_path"]))


def require_data(jobs: Sequence[Job]) -> None:
    """A run that has begun holds its own data."""
    needing = [
        job for job in jobs if not Run(job.folder).manifest_file.exists() and not job.settings.get("flower_address")
    ]
    for job in {job.settings["dataset"]: job for job in needing}.values():
        if not _is_here(job) and job.settings["dataset"] not in catalogue.entries():
            locate(job.settings, SILENT)  # It refuses, and says where it looked.


def _build(job: Job, progress: Progress) -> str:
    """Loads the data and builds the model. Returns the data's fingerprint."""
    from recbole_ext.runs.environment import choose_device  # Imports PyTorch.

    settings, task = job.settings, task_of(job.settings["model"])
    if settings.get("use_text") and not settings["text_vectors"]:
        progress.note(f"{job.title}: it is checked without item text, which can take minutes to encode.")
        settings = settings | {"use_text": False}
    settings = task.settled(settings, data := task.load_data(settings, SILENT))
    if job.awaits and not data.counts()["valid_cases"]:
        raise NoData("Tuning needs validation cases, and this split has none.")
    task.job(Run(job.folder), settings, data, choose_device(settings | {"device": "cpu"}), SILENT)
    return getattr(data, "merged_fingerprint", None) or data.fingerprint()


def _other_candidates(ours: Job, theirs: Job) -> str | None:
    keys = ("mask_seen", "eval_args", "sampler", "eval_seed", "candidates")
    return next((key for key in keys if ours.settings.get(key) != theirs.settings.get(key)), None)


def _check_variants(jobs: Sequence[Job], progress: Progress) -> None:
    """For one seed of each variant on each data set. Nothing is downloaded."""
    variants: dict[Path, Job] = {}
    for job in jobs:
        if not job.settings.get("flower_address"):
            variants.setdefault(job.folder.parent, job)
    if absent := {job.settings["dataset"] for job in variants.values() if not _is_here(job)}:
        progress.warn(f"These data sets are not here yet, so nothing is checked against them: {some(sorted(absent))}.")
    faults, first = [], dict[Path, tuple[str, Job]]()
    with progress.task("Checking the variants", len(variants)) as advance:
        for folder, job in variants.items():
            if job.settings["dataset"] not in absent:
                try:
                    fingerprint, other = first.setdefault(folder.parent, (own := _build(job, progress), job))
                    if own != fingerprint:
                        progress.warn(f"{job.title} and {other.title} differ in data or split, and cannot be paired.")
                    elif key := _other_candidates(job, other):
                        progress.warn(f"{job.title} and {other.title} differ in {key}, so their protocols differ.")
                except InputError as error:
                    faults.append(f"{job.title}: {error}")
            advance(1)
    if faults:
        raise BadSetting("\n".join(faults))


def _shortlist_for(dataset: str, layers: Sequence[Layer], progress: Progress) -> str:
    folder, given = catalogue.named_folder([*layers, {"dataset": dataset}], progress), named_in(layers)
    return next(filter(None, (task.shortlist(folder, given) for task in all_tasks())), _OF_NEXT_ITEMS)


@dataclass(frozen=True)
class Study:
    """The arguments of `recx study`."""

    name: str
    output: Path | None
    layers: Sequence[Layer]
    only: dict[str, Sequence[Any]]
    shard: slice

    def _source(self, progress: Progress) -> tuple[str, Path | None]:
        """The study and its folder. `shortlist` stands for that of the data's task, unless its folder has another."""
        if self.name.lower() != _SHORTLIST or Path(self.name).is_file():
            return self.name, self.output
        output = self.output or Path("studies", _SHORTLIST)
        if StudyFolder.is_one(output):
            shipped = (name for name in files_in("study") if name.startswith(f"{_SHORTLIST}-"))
            titles = {spec.read(spec.find(name)).title: name for name in shipped}
            return titles.get(StudyFolder.open(output).title, _OF_NEXT_ITEMS), output
        found = {_shortlist_for(dataset, self.layers, progress) for dataset in self.only.get("datasets", ())}
        if len(found) > 1:
            raise BadArgument("These data sets are for different tasks. Give each its own shortlist and --output.")
        return found.pop() if found else _OF_NEXT_ITEMS, output

    def _checked(self, progress: Progress) -> tuple[StudyFolder, list[Job], list[Job]]:
        """The folder, the runs of all shards, and those of this shard that are not finished."""
        folder, planned = plan(*self._source(progress), self.layers, self.only, progress)
        folder.check_place()
        refuse_another_budget(folder, planned)
        refuse_stale_runs(folder, planned, progress)
        waiting = [job for job in planned[self.shard] if not is_finished(job)]
        require_data(waiting)
        return folder, planned, waiting

    def dry_run(self, progress: Progress) -> list[dict[str, Any]]:
        """The searches and the runs. It changes nothing."""
        _, planned, waiting = self._checked(progress)
        jobs = planned[self.shard]
        _check_variants(waiting, progress)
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
        folder, planned, waiting = self._checked(progress)
        jobs = planned[self.shard]
        at_once = at_once or min(spec.read(spec.find(self._source(SILENT)[0])).jobs, os.cpu_count() or 1)
        folder.save()
        progress.note(
            f"Study folder: {folder.path}. {len(jobs) - len(waiting)} of {len(jobs)} runs are already finished."
        )
        failures: dict[str, str] = {}
        if searches := list({job.awaits.folder: job.awaits for job in waiting if job.awaits}.values()):
            first = (self.shard.start or 0) % len(searches)  # Shards begin with different searches.
            failures = run_jobs(searches[first:] + searches[:first], at_once, progress)
            waiting = self._checked(SILENT)[2]
        ready = [job for job in waiting if not job.awaits]
        failed = run_jobs(ready, at_once, progress)
        summary = {"folder": str(folder.path), "trained": len(ready) - len(failed), "failed": failures | failed}
        left, own = set(folder.unfinished()), {job.folder for job in planned}
        given_up = len(failed) + len(waiting) - len(ready)  # If more are left, other shards are still at work.
        complete = len(left & own) <= given_up and bool(own - left)
        return folder, summary | {"unfinished": len(left), "complete": complete}

"""Finds the faults of a study that show only with its data, without training anything."""

from collections.abc import Sequence
from pathlib import Path

from recbole_ext.data import catalogue
from recbole_ext.data.locate import available, locate
from recbole_ext.errors import InputError, some
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import Run
from recbole_ext.studies.plan import Job
from recbole_ext.tasks import class_named, task_of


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
    data = task.load_data(settings, SILENT)
    if job.awaits and not data.counts()["valid_cases"]:
        raise InputError("Tuning needs validation cases, and this split has none.")
    class_named(task.job_class)(Run(job.folder), settings, data, choose_device(settings | {"device": "cpu"}), SILENT)
    return getattr(data, "merged_fingerprint", None) or data.fingerprint()


def _other_candidates(ours: Job, theirs: Job) -> str | None:
    keys = ("mask_seen", "eval_args", "sampler", "eval_seed", "candidates")
    return next((key for key in keys if ours.settings.get(key) != theirs.settings.get(key)), None)


def rehearse(jobs: Sequence[Job], progress: Progress) -> None:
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
        raise InputError("\n".join(faults))

"""Whether the runs in a study's folder still belong to it: their settings, their data and their model's source."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from recbole_ext.config.kinds import AUTO, Mark
from recbole_ext.config.settings import keeping_choices, open_choices
from recbole_ext.errors import Stale, some
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.provenance import Digests, input_digests, provenance_of
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.plan import Job
from recbole_ext.tasks import schema_of, task_of, trust

_WAY_OUT = "Rename the variant, delete that folder, or use another --output."


def _changed_settings(job: Job) -> set[str]:
    """Refuses any change that a resumed run could not make."""
    stored, schema = (run := Run.open(job.folder)).settings(), schema_of(job.settings["model"])
    if run.manifest_file.exists() and {*open_choices(job.settings, schema)} <= {*run.manifest["chosen"]}:
        job = replace(job, settings=keeping_choices(job.settings, stored, schema))
    free = {*schema.marked(Mark.MACHINE), "preset"}  # What a preset sets is compared, and not its name.
    changed = {key for key, value in job.settings.items() if stored.get(key) != value} - free
    if key := min(changed - {*schema.marked(Mark.RESUME)}, default=None):
        raise Stale(
            f"{job.folder} has {key} {stored.get(key)}, and the study now says {job.settings[key]}. {_WAY_OUT}",
            what=key,
        )
    return changed


def is_finished(job: Job) -> bool:
    """Refuse a run whose settings differ from the study's. If the study only trains longer, the run is unfinished."""
    if not (run := Run(job.folder)).settings_file.exists():
        return False
    if job.awaits:
        raise Stale(
            f"{job.folder} was trained without the whole search that the study now has. {_WAY_OUT}", what="search"
        )
    trust(job.settings)
    changed, unit = _changed_settings(job), task_of(job.settings["model"]).step_key
    if job.settings[unit] == AUTO and unit in changed:
        raise Stale(f"{job.folder} was given its number of {unit}, and the study now says auto. {_WAY_OUT}", what=unit)
    if run.result_file.exists() and unit in changed and job.settings[unit] < (done := len(run.result()["history"])):
        raise Stale(
            f"{job.folder} has trained {done} {unit}, and the study now says {job.settings[unit]}. {_WAY_OUT}",
            what=unit,
        )
    return run.result_file.exists() and not changed


def _data_change(job: Job, run: Run) -> list[str]:
    """Loads the data as the run would today, and returns the parts that differ from its own."""
    now = provenance_of(job.settings, run.task.load_data(job.settings, SILENT), {}).data
    return [name for name, digest in run.provenance().data.items() if now.get(name) != digest]


def _check_variant(jobs: Sequence[Job], inputs: Digests) -> None:
    """The jobs differ in their seeds alone, so one load serves all that were made from the same files."""
    model, checked = jobs[0].settings["model"], [inputs]
    trust(jobs[0].settings)
    for job in jobs:
        _changed_settings(job)
        made = (run := Run(job.folder)).provenance()
        if (run.last_file.exists() or run.result_file.exists()) and (edited := made.source_change(model)):
            advice = "Undo the change, rename the variant, delete its runs, or use another --output."
            raise Stale(f"{edited} since {job.folder} was trained. {advice}", what="source")
        if inputs and made.inputs not in checked:
            if parts := _data_change(job, run):
                raise Stale(
                    f"The data set {job.settings['dataset']} has changed since {job.folder} was trained, in "
                    f"{some(parts)}. Restore the data, delete its runs, or use another --output.",
                    what="data",
                )
            checked.append(made.inputs)


def refuse_another_budget(folder: StudyFolder, planned: Sequence[Job]) -> None:
    """The planned runs are checked against their searches. Those that --variant or --dataset leaves out are not."""
    if not StudyFolder.is_one(folder.path) or (before := StudyFolder.open(folder.path).trials) == folder.trials:
        return
    everyone = {folder.run_folder(d, v, 0).parent for d in folder.datasets for v in folder.variants}
    if other := min(filter(Path.exists, everyone - {job.folder.parent for job in planned}), default=None):
        raise Stale(
            f"{other} was trained with `tune: {before}`, so `tune: {folder.trials}` would not give equal budgets. "
            "Undo the change, delete the runs, or use another --output.",
            what="budget",
        )


def refuse_stale_runs(folder: StudyFolder, planned: Sequence[Job], progress: Progress) -> None:
    """Checks every seed of the planned variants, since all are pooled, whichever of them this command trains."""
    absent = {}
    for variant, job in {job.folder.parent: job for job in planned if not job.awaits}.items():
        seeds = (replace(job, folder=variant / f"seed-{s}", settings=job.settings | {"seed": s}) for s in folder.seeds)
        if started := [one for one in seeds if Run(one.folder).manifest_file.exists()]:
            _check_variant(started, inputs := input_digests(job.settings))
            if not inputs and not job.settings.get("flower_address"):
                absent[job.settings["dataset"]] = True
    if absent:
        progress.warn(f"The runs are not checked against data sets that are not here: {some(absent)}. See --data-path.")

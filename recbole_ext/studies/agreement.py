"""What differs between the makings of finished runs, as far as their folders record it."""

from collections.abc import Iterator, Sequence

from recbole_ext.config.kinds import Mark
from recbole_ext.config.schema import task_schema
from recbole_ext.errors import some
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.provenance import differing


def _source_difference(ours: Finished, theirs: Finished) -> str | None:
    model, sources = ours.settings.get("model"), (ours.provenance.source, theirs.provenance.source)
    files = differing(*sources) if all(sources) and model == theirs.settings.get("model") else []
    return f"the source of {model} ({some(files)})" if files else None


def _difference(ours: Finished, theirs: Finished) -> str | None:
    parts = ours.provenance.data_difference(theirs.provenance)
    return f"their data ({some(parts)})" if parts else _source_difference(ours, theirs)


def why_not_pooled(runs: Sequence[Finished]) -> str | None:
    """Why these runs are not seeds of one experiment."""
    first, schema = runs[0], task_schema(runs[0].task)
    free = {"seed", *schema.marked(Mark.MACHINE), *schema.marked(Mark.RESUME)} - {*schema.marked(Mark.CONTROL)}
    for index, run in enumerate(runs[1:], 1):
        keys = [
            key for key, value in run.settings.items() if key not in free and first.settings.get(key, value) != value
        ]
        for other in runs[:index]:
            pair = f"{other.run.folder} and {run.run.folder}"
            if what := some(keys) or _difference(run, other):
                return f"{pair} differ in {what}. Delete the outdated runs, and run the study again."
            if run.settings.get("seed") == other.settings.get("seed"):
                return f"{pair} have the same seed. Delete the copy, and run the study again."
    return None


def cautions(runs: Sequence[Finished], baseline: Finished) -> Iterator[str]:
    """What a reader of these runs' scores, beside the baseline's, has to know."""
    for run in runs:
        yield from (f"{run.run.folder}: {text}" for text in run.task.warnings(run.result))
        if warning := run.run.unchecked():
            yield warning
        if edited := run.provenance.source_change(str(run.settings.get("model"))):
            yield f"{edited} since {run.run.folder} was trained. Its scores are those of the earlier source."
        for key in (run.task.step_key, "stopping_step"):
            if run.settings.get(key) != runs[0].settings.get(key):
                yield f"{runs[0].run.folder} and {run.run.folder} are pooled as seeds, but differ in {key}."
    if what := _difference(runs[0], baseline):
        yield f"{runs[0].run.folder} and {baseline.run.folder} differ in {what}."

"""The searches within a study: one for each data set and variant, all with the same number of trials."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from recbole_ext.config.schema import schema_of
from recbole_ext.config.settings import Layer, resolve
from recbole_ext.errors import InputError
from recbole_ext.progress import Progress
from recbole_ext.runs.provenance import input_digests
from recbole_ext.studies import search_folder
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.spaces import NothingToSearch, search_space, untried_point
from recbole_ext.studies.variants import Variant


@dataclass(frozen=True)
class Search:
    """The arguments of one `recx tune`."""

    title: str
    folder: Path
    layers: Sequence[Layer]
    trials: int
    space: Layer | None

    def winner(self) -> Layer | None:
        """The best trial's settings, once the search is finished. Refuses a search that is no longer the study's."""
        if not search_folder.is_one(self.folder):
            return None
        settings = resolve(self.layers)
        space, found = search_space(settings, self.layers, self.space), search_folder.summary(self.folder)
        made = search_folder.check(self.folder, settings, space)
        if (done := len(found["trials"])) > self.trials:
            raise InputError(
                f"{self.folder} has had {done} trials, so `tune: {self.trials}` would not give equal budgets."
            )
        if (inputs := input_digests(settings)) and inputs != made.inputs:
            search_folder.check(self.folder, settings, space, search_folder.data_now(settings))
        finished = done == self.trials or untried_point(space, (row["settings"] for row in found["trials"]), 0) is None
        return found["best"]["settings"] if finished and found["best"] else None

    def run(self, progress: Progress) -> None:
        """If another shard of the study is at work on this search, wait for it."""
        from recbole_ext.studies.tuning import tune  # Imports PyTorch.

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder.with_name(f".{self.folder.name}.lock")):
            tune(self.layers, self.folder, self.trials, self.space, progress)


def planned_search(
    study: StudyFolder, dataset: str, variant: Variant, layers: list[Layer], given: Sequence[Layer], progress: Progress
) -> Search | None:
    """None if the variant has nothing to tune. What the command line has `given` is not searched."""
    layers = [schema_of(variant.model, quick=True).old_behaviour(study.settings_version), *layers]
    settings = resolve(layers)
    fixed = {str(key).lower() for layer in (*given, variant.sweep["values"] if variant.sweep else {}) for key in layer}
    space = variant.space and {key: value for key, value in variant.space.items() if str(key).lower() not in fixed}
    try:
        search_space(settings, layers, space)
    except NothingToSearch:
        progress.note(f"{variant.name} has nothing to tune, and runs with its settings as they are.")
        return None
    search_folder.check_tunable(settings)
    return Search(
        f"Tuning {variant.name} on {dataset}", study.search_folder(dataset, variant.name), layers, study.trials, space
    )

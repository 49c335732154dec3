"""What an opened run of any task has: its settings, its data, and the means to score it again."""

from typing import Any

from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, amend
from recbole_ext.data.dataset import Part
from recbole_ext.errors import InputError
from recbole_ext.progress import Progress
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import task_of


class OpenedRun:
    """A run that has weights to serve. It needs only its own folder."""

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        if not run.best_file.exists():
            raise InputError(f"{run.folder} has no {run.best_file.name} yet. Go on with `recx train --resume`.")
        if not run.result_file.exists():
            progress.warn(f"{run.folder} is not finished. These are its best weights so far.")
        self._run, self._progress = run, progress
        self._settings = amend(run.settings(), [{"device": device}], Mark.EVALUATION, progress)
        self._device, self.task = choose_device(self._settings), task_of(self._settings["model"])
        self._trained = run.data(self.task.Data)

    def _require_clients(self) -> None:
        if self.task.federated and self._settings["flower_address"]:
            raise InputError(f"The clients of {self._run.folder} are at its sites. Use the run folder at each site.")

    def _report(self, settings: Any, part: Part) -> dict[str, Any]:
        raise NotImplementedError

    def evaluate(self, *settings: Layer, valid: bool = False) -> dict[str, Any]:
        """Scores the best weights again. Returns `protocol` and `test`, or `valid`, as result.json has them."""
        self._require_clients()
        chosen = amend(self._settings, settings, Mark.EVALUATION, self._progress)
        part = Part.VALID if valid else Part.TEST
        if not self._trained.counts()[f"{part.name.lower()}_cases"]:
            raise InputError(f"{self._run.folder} has no {part.name.lower()} cases.")
        return self._report(chosen, part)

"""What an opened run of any task has: its settings, its data, and the means to score it again."""

import math
from functools import cached_property
from typing import Any

from recbole_ext import machine, threads
from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, Strict, data_folder
from recbole_ext.data.dataset import Split
from recbole_ext.display import printable
from recbole_ext.errors import BadArgument, NoData, Unsupported
from recbole_ext.files import file_digest
from recbole_ext.progress import Progress
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import amend


class OpenedRun:
    """A run that has weights to serve. It needs only its own folder."""

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        if not run.best_file.exists():
            raise NoData(f"{run.folder} has no {run.best_file.name} yet. Go on with `recx train --resume`.")
        if not run.result_file.exists():
            progress.warn(f"{run.folder} is not finished: it has no result.json. These are its best weights so far.")
        self._run, self._progress = run, progress
        self._settings = amend(run.settings(), [{"device": device}], Mark.EVALUATION, progress)
        self._device, self.task = choose_device(self._settings), run.task
        threads.share_cores()
        self._trained = run.data(self.task.Data)
        self._warned = [run.unchecked(), *run.manifest.get("fixed_results", {}).get("warnings", ())]
        for warning in filter(None, self._warned):
            progress.warn(warning)
        if edited := run.provenance().source_change(self._settings["model"]):
            progress.warn(f"{edited} since {run.folder} was trained. Its weights now run in the changed code.")

    @cached_property
    def name(self) -> str:
        """Identifies the model, by its folder and a digest of its files."""
        listed = self._run.digests_file if self._run.digests_file.exists() else self._run.best_file
        return f"{printable(self._run.folder.resolve().name)}@{file_digest(listed)[:8]}"

    def about(self) -> dict[str, str]:
        return {key: self._settings[key] for key in ("model", "dataset")} | {"run": self.name}

    def _report(self, settings: Any, part: Split) -> dict[str, Any]:
        raise NotImplementedError

    def _report_on(self, settings: Any) -> dict[str, Any]:
        """`settings` are the run's, but their `dataset` and `data_path` name the new data."""
        raise Unsupported(f"--on does not apply to a run of {settings['model']}.")

    def evaluate(self, *settings: Layer, valid: bool = False, on: str | None = None) -> dict[str, Any]:
        """Scores the best weights again. Returns `protocol` and `test`, or `valid`, as result.json has them.

        With `on`, the test cases come from that data set instead.
        """
        if on is None:
            self.task.require_cases(self._run, self._settings)
        elif not isinstance(on, str):
            raise BadArgument(f"on should be the name of a data set, not {type(on).__name__}.")
        if on is not None and valid:
            raise BadArgument("--on scores new data, which has no validation cases. Leave out --valid.")
        lookup = [] if on is None else [{"data_path": None}]  # As for any data set, and not where the run's was.
        chosen = amend(self._settings, [*lookup, *settings], Mark.EVALUATION, Strict(self._progress, settings))
        if on is not None:
            with machine.turn(chosen):
                return self._report_on(chosen | {"dataset": on, "data_path": str(data_folder(chosen["data_path"]))})
        part = Split.VALID if valid else Split.TEST
        if not self._trained.counts()[f"{part.name.lower()}_cases"]:
            raise NoData(f"{self._run.folder} has no {part.name.lower()} cases.")
        with machine.turn(chosen):
            report = self._report(chosen, part)
        if self._run.result_file.exists():
            stored = self._run.result()
            if chosen == self._settings and not valid:
                self._check_scores(report, stored)
            for warning in self.task.warnings(stored):
                if warning not in self._warned:
                    self._progress.warn(warning)
        return report

    def _check_scores(self, report: dict[str, Any], stored: dict[str, Any]) -> None:
        """This notices what no digest covers, such as a change in a library."""
        for name, then in stored["test"].items() if report["protocol"] == stored.get("protocol") else ():
            if not math.isclose(now := report["test"].get(name, then), then, rel_tol=1e-3, abs_tol=1e-4):
                self._progress.warn(
                    f"{name} is {now} now, and {then} in {self._run.result_file}. Unless another device explains that, "
                    f"the model's code, {self._run.settings_file.name} or {self._run.best_file.name} has changed."
                )
                return

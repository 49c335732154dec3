"""A run's history as TensorBoard scalars, under RecBole's own tags and some more."""

from typing import Any

from recbole_ext import distributed
from recbole_ext.config.settings import Settings
from recbole_ext.files import writing
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run


class Board(Progress):
    """Passes every report on and, if the settings ask for that, writes the steps to the run's folder."""

    def __init__(self, progress: Progress, run: Run, settings: Settings) -> None:
        self.note, self.warn, self.task = progress.note, progress.warn, progress.task  # type: ignore[method-assign]
        self.unused = progress.unused  # type: ignore[method-assign]
        self._progress, self._run, self._settings = progress, run, settings
        self._metric = settings["valid_metric"].lower()
        self._folder = run.folder / "log_tensorboard"
        self._writer: Any = None

    def step(self, entry: dict[str, Any]) -> None:
        if self._settings["tensorboard"] and not distributed.rank():
            from torch.utils.tensorboard import SummaryWriter

            scalars = {f"Train/{name}": value for name, value in entry.items() if name not in ("step", "loss")}
            scalars |= {f"Valid/{name}": value for name, value in entry["valid"].items()}
            scalars |= {"Loss/Train": entry["loss"], "Vaild_score": entry["valid"].get(self._metric)}  # RecBole's.
            with writing(self._folder):
                self._writer = self._writer or SummaryWriter(self._folder)
                for tag, value in scalars.items():
                    if isinstance(value, int | float):
                        self._writer.add_scalar(tag, value, entry["step"] - 1)  # RecBole counts from 0.
                self._writer.flush()
        self._progress.step(entry)

    def close(self) -> None:
        if not self._writer:
            return
        with writing(self._folder), self._writer:
            if self._run.result_file.exists() and (score := self._run.result()["valid"].get(self._metric)):
                plain = {key: x for key, x in self._settings.items() if isinstance(x, bool | int | float | str)}
                self._writer.add_hparams(plain, {"hparam/best_valid_result": score}, run_name=".")

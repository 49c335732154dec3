"""A run's history as TensorBoard scalars, under RecBole's own tags and some more."""

from pathlib import Path
from typing import Any

from recbole_ext.config.settings import Settings
from recbole_ext.progress import Progress


class Board(Progress):
    """Passes every report on, and writes the steps to `folder`."""

    def __init__(self, progress: Progress, folder: Path, settings: Settings) -> None:
        self.note, self.warn, self.task = progress.note, progress.warn, progress.task  # type: ignore[method-assign]
        self._progress, self._folder, self._settings = progress, folder, settings
        self._writer: Any = None

    def step(self, entry: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = self._writer or SummaryWriter(str(self._folder))
        scalars = {f"Train/{name}": value for name, value in entry.items() if name not in ("step", "loss")}
        scalars |= {f"Valid/{name}": value for name, value in entry["valid"].items()}
        scalars["Loss/Train"] = entry["loss"]
        scalars["Vaild_score"] = entry["valid"].get(self._settings["valid_metric"].lower())  # RecBole's spelling.
        for tag, value in scalars.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(tag, value, entry["step"] - 1)  # RecBole counts from 0.
        self._writer.flush()
        self._progress.step(entry)

    def close(self, result: dict[str, Any]) -> None:
        if self._writer:
            if score := result.get("valid", {}).get(self._settings["valid_metric"].lower()):
                plain = {k: x for k, x in self._settings.items() if isinstance(x, bool | int | float | str)}
                self._writer.add_hparams(plain, {"hparam/best_valid_result": score}, run_name=".")
            self._writer.close()

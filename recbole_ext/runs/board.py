"""A run's history as TensorBoard scalars, under RecBole's own tags and some more."""

import io
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from recbole_ext.config.settings import Settings
from recbole_ext.errors import RecxError
from recbole_ext.progress import Progress


class Board(Progress):
    """Passes every report on, and writes the steps to `folder`."""

    def __init__(self, progress: Progress, folder: Path, settings: Settings) -> None:
        self.note, self.warn, self.task = progress.note, progress.warn, progress.task  # type: ignore[method-assign]
        self._progress, self._settings = progress, settings
        self._file = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"

    def _append(self, summaries: Iterable[Any], step: int) -> None:
        """`SummaryWriter` writes in a thread of its own, where a full disk is a traceback that nobody can catch."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = [] if self._file.exists() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        events += [Event(wall_time=time.time(), step=step, summary=summary) for summary in summaries]
        writer = RecordWriter(records := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        self._file.parent.mkdir(exist_ok=True)
        with self._file.open("ab") as file:
            file.write(records.getvalue())

    def step(self, entry: dict[str, Any]) -> None:
        from torch.utils.tensorboard.summary import scalar

        scalars = {f"Train/{name}": value for name, value in entry.items() if name not in ("step", "loss")}
        scalars |= {f"Valid/{name}": value for name, value in entry["valid"].items()}
        scalars["Loss/Train"] = entry["loss"]
        scalars["Vaild_score"] = entry["valid"].get(self._settings["valid_metric"].lower())  # RecBole's spelling.
        summaries = [scalar(tag, value) for tag, value in scalars.items() if isinstance(value, int | float)]
        try:
            self._append(summaries, entry["step"] - 1)  # RecBole counts from 0.
        except OSError as error:
            raise RecxError(
                f"Could not write {self._file}: {error.strerror}. The checkpoint is saved. "
                "Go on with `recx train --resume`, after making room or with --set tensorboard=false."
            ) from error
        self._progress.step(entry)

    def close(self, result: dict[str, Any]) -> None:
        if self._file.exists() and (score := result.get("valid", {}).get(self._settings["valid_metric"].lower())):
            from torch.utils.tensorboard.summary import hparams, scalar

            plain = {key: x for key, x in self._settings.items() if isinstance(x, bool | int | float | str)}
            tag = "hparam/best_valid_result"
            try:
                self._append([*hparams(plain, {tag: score}), scalar(tag, score)], 0)
            except OSError as error:
                self.warn(f"Could not write {self._file}: {error.strerror}. The result is saved.")

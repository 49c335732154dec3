"""The one round loop, and the engine that simulates every client in this process."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Split
from recbole_ext.errors import NotFinite, some
from recbole_ext.federated.messages import (
    ANSWERED,
    LOSS,
    MEBIBYTES,
    USED,
    Broadcast,
    Report,
    Tensors,
    Totals,
    finite_rows,
)
from recbole_ext.federated.privacy import ROUNDS_ALLOWED, poisson_sample
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import Engine, Strategy
from recbole_ext.ops.layout import to_device
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import State, read_state, save_weights, section, write_state
from recbole_ext.runs.folder import reading
from recbole_ext.runs.schedule import VALIDATED_WITHOUT, Schedule
from recbole_ext.tasks import RunData

TRAINED_WITHOUT = "trained_without"  # In a round's entry: the sites that took no part in it.
_DROPOUT_STREAM = 1


class LocalEngine:
    """Runs clients in batches. Apart from their private state, its memory depends only on `clients_at_once`."""

    def __init__(self, strategy: Strategy, settings: FederatedSettings, hosted: range | None = None) -> None:
        """The engine runs the `hosted` clients, or by default all the strategy's clients."""
        self._strategy, self._settings = strategy, settings
        self._hosted = range(strategy.n_clients) if hosted is None else hosted
        count, initial = len(self._hosted), strategy.initial_private()
        self._private = {name: value.repeat(count, *[1] * value.ndim) for name, value in initial.items()}

    def _batches(self, clients: np.ndarray) -> Iterator[tuple[np.ndarray, Tensors]]:
        for start in range(0, len(clients), size := self._settings["clients_at_once"]):
            batch = clients[start : start + size]
            yield batch, self.private_of(batch)

    def private_of(self, clients: np.ndarray) -> Tensors:
        return {name: value[clients - self._hosted.start] for name, value in self._private.items()}

    def _train(self, broadcast: Broadcast, clients: np.ndarray, totals: Totals) -> Iterator[tuple[np.ndarray, Tensors]]:
        """Each batch of clients, with its new private state."""
        for batch, private in self._batches(clients):
            yield batch, self._strategy.train(broadcast, batch, private, totals)

    def _report(self, broadcast: Broadcast, clients: np.ndarray, part: Split) -> list[Report]:
        return [self._strategy.report(broadcast, batch, private, part) for batch, private in self._batches(clients)]

    def train(self, broadcast: Broadcast, clients: np.ndarray, advance: Callable[[float], None]) -> Totals:
        generator = np.random.default_rng([self._settings["seed"], broadcast.round, _DROPOUT_STREAM])
        draws, totals = generator.random(self._strategy.n_clients), Totals()
        for batch, trained in self._train(
            broadcast, clients[draws[clients] >= self._settings["client_dropout"]], totals
        ):
            finite = finite_rows(trained)  # A client whose step failed keeps its old state.
            for name, value in trained.items():
                self._private[name][to_device(batch - self._hosted.start, value.device)[finite]] = value[finite]
            advance(len(batch))
        return totals

    def report(self, broadcast: Broadcast, part: Split) -> list[Report]:
        trainable = self._strategy.trainable[np.isin(self._strategy.trainable, self._hosted)]
        everyone = np.concatenate([trainable, np.setdiff1d(np.array(self._hosted, np.int64), trainable)])
        return self._report(broadcast, everyone, part)

    def tally(self, broadcast: Broadcast, part: Split) -> Tensors:
        return self._strategy.tally(reports) if (reports := self.report(broadcast, part)) else {}

    def score(self, broadcast: Broadcast, part: Split) -> dict[str, float]:
        return self._strategy.score(self.report(broadcast, part))

    def absent(self) -> list[str]:
        return []

    def keep(self, round_: int) -> None:
        """There is nothing to keep, because a snapshot holds all private state."""

    def snapshot(self) -> Tensors:
        return {name: value.to("cpu", copy=True) for name, value in self._private.items()}

    def restore(self, snapshot: Tensors) -> None:
        for name, value in self._private.items():
            value.copy_(snapshot[name])


def schedule_of(settings: FederatedSettings, data: RunData) -> Schedule:
    """The server of real sites has no cases of its own, and expects that the sites have some."""
    return Schedule(settings, bool(settings["flower_address"] or data.counts()["valid_cases"]))


class Federation:
    """The server's state, and the rounds in which it trains with the clients of an engine."""

    def __init__(
        self, strategy: Strategy, engine: Engine, settings: FederatedSettings, progress: Progress = SILENT
    ) -> None:
        self.strategy, self.engine, self.settings, self.progress = strategy, engine, settings, progress
        self.server, self._schedule = strategy.initial_server(), schedule_of(settings, strategy.data)

    def snapshot(self) -> Tensors:
        server = {f"server/{name}": value.to("cpu", copy=True) for name, value in self.server.items()}
        return server | {f"clients/{name}": value for name, value in self.engine.snapshot().items()}

    def restore(self, snapshot: Tensors) -> None:
        self.server = {name: snapshot[f"server/{name}"].to(value, copy=True) for name, value in self.server.items()}
        self.engine.restore(section(snapshot, "clients/"))

    def reports(self, part: Split, **options: str) -> list[Report]:
        """Only where the clients are in this process."""
        assert isinstance(self.engine, LocalEngine)
        return self.engine.report(replace(self.strategy.broadcast(self.server, 0), options=options), part)

    def score(self, part: Split) -> dict[str, float]:
        return self.engine.score(self.strategy.broadcast(self.server, 0), part)

    def _validation_tally(self, server: Tensors) -> Tensors:
        return self.engine.tally(self.strategy.broadcast(server, 0), Split.VALID)

    def _sample(self, round_: int) -> np.ndarray:
        """A fixed number of clients, or Poisson sampling where the privacy accountant assumes that."""
        clients, fraction = self.strategy.trainable, self.settings["client_fraction"]
        if self.settings.get("noise_multiplier"):
            return poisson_sample(clients, fraction)
        draws = np.random.default_rng([self.settings["seed"], round_]).random(len(clients))
        return clients[np.sort(draws.argsort()[: max(1, round(fraction * len(clients)))])]

    def train_round(self, round_: int) -> dict[str, Any]:
        """Returns the round's entry in the history."""
        started, asked = time.perf_counter(), self._sample(round_)
        broadcast = self.strategy.broadcast(self.server, round_)
        with self.progress.task(f"Round {round_} of at most {self._schedule.steps}", len(asked)) as advance:
            totals, absent = self.engine.train(broadcast, asked, advance), self.engine.absent()
        answered, used = round(totals.number(ANSWERED)), round(totals.number(USED))
        if answered and not used:
            raise NotFinite(f"Every client sent NaN or infinite values in round {round_}. Try a lower learning_rate.")
        validate = self._validation_tally if self._schedule.validates else None
        self.server, logs = self.strategy.next_server(self.server, totals, round_, validate)
        if self.settings.get("noise_multiplier"):
            logs[ROUNDS_ALLOWED] = self.settings["rounds"]
        return {
            "step": round_,
            "loss": totals.number(LOSS) / used if used and LOSS in totals.sums else None,
            "clients": used,
            "dropped_out": len(asked) - answered,
            "not_finite": answered - used,
            "bytes_up": round(totals.number(MEBIBYTES) * 2**20),
            "bytes_down": broadcast.size_in_bytes() * len(asked),
            **({TRAINED_WITHOUT: absent} if absent else {}),
            **logs,
            "train_seconds": round(time.perf_counter() - started, 4),
        }

    def _validate(self, entry: dict[str, Any]) -> dict[str, float]:
        scores = self.score(Split.VALID)
        if absent := self.engine.absent():
            entry[VALIDATED_WITHOUT] = absent
        return scores

    def details(self, state: State) -> dict[str, Any]:
        """What result.json has beside the scores."""
        return self.strategy.details(state.history) | {"engine": self.settings["engine"]}

    def fit(self, last_file: Path, best_file: Path) -> State:
        """Train, or go on from `last_file`. Server and clients end with the best round's state."""
        state, schedule = State(), self._schedule
        if last_file.exists():
            current, state = read_state(last_file)
            with reading(last_file):
                self.restore(current)
            if schedule.resume(state, lambda: self._validate(state.history[-1])):
                write_state(last_file, current, state)
            del current
        saved_rounds, saved_best = len(state.history), state.best_epoch
        while not schedule.is_done(state):
            self.engine.keep(state.best_epoch)
            entry = self.train_round(round_ := len(state.history) + 1)
            entry["valid"] = schedule.validation(round_, partial(self._validate, entry))
            if improved := schedule.record(state, entry):
                state.best_weights = self.snapshot()
            if schedule.is_done(state) or not round_ % self.settings["rounds_per_checkpoint"]:
                write_state(last_file, state.best_weights if improved else self.snapshot(), state)
                if state.best_epoch != saved_best:
                    save_weights(best_file, state.best_weights)
                saved, saved_rounds, saved_best = state.history[saved_rounds:], round_, state.best_epoch
            else:
                saved = []
            self.progress.note(_summary(entry, schedule.is_best(state, entry)))
            for one in saved:
                self.progress.step(one)
        schedule.conclude(state, self.snapshot)
        self.engine.keep(state.best_epoch)
        self.restore(state.best_weights)
        return state


def _summary(entry: dict[str, Any], improved: bool) -> str:
    parts = [f"{entry['clients']:,} clients", f"{entry['train_seconds']:.1f} s"]
    parts += [f"{entry[key]:,} {key.replace('_', ' ')}" for key in ("dropped_out", "not_finite") if entry[key]]
    parts += [f"loss {entry['loss']:.4f}"] if entry["loss"] is not None else []
    parts += [f"validated without {some(entry[VALIDATED_WITHOUT])}"] if VALIDATED_WITHOUT in entry else []
    parts += [f"valid {name} {round(value, 4)}" for name, value in entry["valid"].items()]
    return f"Round {entry['step']}: {', '.join(parts)}{' (best)' if improved and entry['valid'] else ''}"

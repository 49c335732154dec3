"""The one round loop, and the engine that simulates every client in this process."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Split
from recbole_ext.errors import NotFinite
from recbole_ext.federated.privacy import ROUNDS_ALLOWED, poisson_sample
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import (
    Broadcast,
    Engine,
    Report,
    Strategy,
    Tensors,
    Upload,
    finite_rows,
    size_in_bytes,
)
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import State, read_state, save_weights, section, write_state
from recbole_ext.runs.folder import reading
from recbole_ext.runs.schedule import Schedule
from recbole_ext.tasks import RunData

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
            some = clients[start : start + size]
            yield some, self.private_of(some)

    def private_of(self, clients: np.ndarray) -> Tensors:
        return {name: value[clients - self._hosted.start] for name, value in self._private.items()}

    def train(self, broadcast: Broadcast, clients: np.ndarray) -> Iterator[Upload]:
        generator = np.random.default_rng([self._settings["seed"], broadcast.round, _DROPOUT_STREAM])
        draws = generator.random(self._strategy.n_clients)
        for some, private in self._batches(clients[draws[clients] >= self._settings["client_dropout"]]):
            upload, trained = self._strategy.train(broadcast, some, private)
            finite = finite_rows(trained, like=upload.loss)  # A client whose step failed keeps its old state.
            for name, value in trained.items():
                self._private[name][upload.clients[finite] - self._hosted.start] = value[finite]
            yield upload

    def report(self, broadcast: Broadcast, part: Split) -> list[Report]:
        trainable = self._strategy.trainable[np.isin(self._strategy.trainable, self._hosted)]
        everyone = np.concatenate([trainable, np.setdiff1d(np.array(self._hosted, np.int64), trainable)])
        return [self._strategy.report(broadcast, some, private, part) for some, private in self._batches(everyone)]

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
        self.server = strategy.initial_server()

    def snapshot(self) -> Tensors:
        server = {f"server/{name}": value.to("cpu", copy=True) for name, value in self.server.items()}
        return server | {f"clients/{name}": value for name, value in self.engine.snapshot().items()}

    def restore(self, snapshot: Tensors) -> None:
        self.server = {name: snapshot[f"server/{name}"].to(value, copy=True) for name, value in self.server.items()}
        self.engine.restore(section(snapshot, "clients/"))

    def reports(self, part: Split) -> list[Report]:
        return self.engine.report(self.strategy.broadcast(self.server, 0), part)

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
        aggregation = self.strategy.aggregation(self.server, round_)
        answered, used, bytes_up, loss = 0, 0, 0, 0.0
        with self.progress.task(f"Round {round_} of at most {self.settings['rounds']}", len(asked)) as advance:
            for upload in self.engine.train(broadcast, asked):
                finite = finite_rows(upload.updates, upload.metadata, like=upload.loss)
                answered, used = answered + len(finite), used + int(finite.sum())
                bytes_up += size_in_bytes(upload)
                loss += upload.loss[finite].double().sum().item()
                aggregation.add(upload if finite.all() else upload[finite])
                advance(len(finite))
        if answered and not used:
            raise NotFinite(f"Every client sent NaN or infinite values in round {round_}. Try a lower learning_rate.")
        self.server, logs = aggregation.finish()
        if self.settings.get("noise_multiplier"):
            logs[ROUNDS_ALLOWED] = self.settings["rounds"]
        return {
            "step": round_,
            "loss": loss / used if used else None,
            "clients": used,
            "dropped_out": len(asked) - answered,
            "not_finite": answered - used,
            "bytes_up": bytes_up,
            "bytes_down": size_in_bytes(broadcast) * len(asked),
            **logs,
            "train_seconds": round(time.perf_counter() - started, 4),
        }

    def test_scores(self, reports: list[Report], state: State, clients: list[str] | None = None) -> dict[str, Any]:
        """The task's part of result.json."""
        scores = self.strategy.describe(reports, Split.TEST, clients) | self.strategy.details(state.history)
        return scores | {"engine": self.settings["engine"]}

    def fit(self, last_file: Path, best_file: Path) -> State:
        """Train, or go on from `last_file`. Server and clients end with the best round's state."""
        state, schedule = State(), schedule_of(self.settings, self.strategy.data)
        if last_file.exists():
            current, state = read_state(last_file)
            with reading(last_file):
                self.restore(current)
            if schedule.resume(state, lambda: self.strategy.score(self.reports(Split.VALID))):
                write_state(last_file, current, state)
            del current
        saved_rounds, saved_best = len(state.history), state.best_epoch
        while not schedule.is_done(state):
            self.engine.keep(state.best_epoch)
            entry = self.train_round(round_ := len(state.history) + 1)
            entry["valid"] = schedule.validation(round_, lambda: self.strategy.score(self.reports(Split.VALID)))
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
    parts += [f"loss {entry['loss']:.4f}"] if entry["clients"] else []
    parts += [f"valid {name} {round(value, 4)}" for name, value in entry["valid"].items()]
    return f"Round {entry['step']}: {', '.join(parts)}{' (best)' if improved and entry['valid'] else ''}"

"""The one round loop."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Part
from recbole_ext.errors import RecxError
from recbole_ext.federated.guarantee import ROUNDS_ALLOWED
from recbole_ext.federated.messages import Report, Tensors, finite_rows, size_in_bytes
from recbole_ext.federated.privacy import poisson_sample
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import Engine, Strategy
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import State, read_state, save_weights, section, write_state
from recbole_ext.runs.folder import reading
from recbole_ext.runs.schedule import Schedule
from recbole_ext.tasks import RunData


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

    def reports(self, part: Part) -> list[Report]:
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
            raise RecxError(f"Every client sent NaN or infinite values in round {round_}. Try a lower learning_rate.")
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
        scores = self.strategy.describe(reports, Part.TEST, clients) | self.strategy.details(state.history)
        return scores | {"engine": self.settings["engine"]}

    def fit(self, last_file: Path, best_file: Path) -> State:
        """Train, or go on from `last_file`. Server and clients end with the best round's state."""
        state, schedule = State(), schedule_of(self.settings, self.strategy.data)
        if last_file.exists():
            current, state = read_state(last_file)
            with reading(last_file):
                self.restore(current)
            if schedule.resume(state, lambda: self.strategy.score(self.reports(Part.VALID))):
                write_state(last_file, current, state)
            del current
        saved_rounds, saved_best = len(state.history), state.best_epoch
        while not schedule.is_done(state):
            self.engine.keep(state.best_epoch)
            entry = self.train_round(round_ := len(state.history) + 1)
            entry["valid"] = schedule.validation(round_, lambda: self.strategy.score(self.reports(Part.VALID)))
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

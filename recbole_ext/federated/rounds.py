"""The one round loop."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.config.settings import Settings
from recbole_ext.data.dataset import Part
from recbole_ext.errors import InputError, RecxError
from recbole_ext.federated.messages import Report, Tensors, finite_rows, size_in_bytes
from recbole_ext.federated.strategy import Engine, Strategy
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.checkpoint import State, read_state, save_weights, section, write_state
from recbole_ext.runs.folder import reading


class Federation:
    def __init__(self, strategy: Strategy, engine: Engine, settings: Settings, progress: Progress = SILENT) -> None:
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
        """A fixed number of clients or, as the privacy accountant assumes, each by its own probability."""
        clients, fraction = self.strategy.trainable, self.settings["client_fraction"]
        draws = np.random.default_rng([self.settings["seed"], round_]).random(len(clients))
        if self.settings.get("noise_multiplier"):
            return clients[draws < fraction]
        return clients[np.sort(draws.argsort()[: max(1, round(fraction * len(clients)))])]

    def train_round(self, round_: int) -> dict[str, Any]:
        """Returns the round's entry in the history."""
        started, asked = time.perf_counter(), self._sample(round_)
        broadcast, aggregation = (
            self.strategy.broadcast(self.server, round_),
            self.strategy.aggregation(self.server, round_),
        )
        answered, used, bytes_up, loss = 0, 0, 0, 0.0
        with self.progress.task(f"Round {round_} of at most {self.settings['rounds']}", len(asked)) as advance:
            for upload in self.engine.train(broadcast, asked):
                finite = finite_rows(upload.updates, upload.metadata, like=upload.loss)
                answered, used, bytes_up = (
                    answered + len(finite),
                    used + int(finite.sum()),
                    bytes_up + size_in_bytes(upload),
                )
                loss += upload.loss[finite].double().sum().item()
                aggregation.add(upload if finite.all() else upload[finite])
                advance(len(finite))
        if answered and not used:
            raise RecxError(f"Every client sent NaN or infinite values in round {round_}. Try a lower learning_rate.")
        self.server, logs = aggregation.finish()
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

    def fit(self, last_file: Path, best_file: Path, validates: bool) -> State:
        """Train, or go on from `last_file`. Server and clients end with the best round's state."""
        settings, state, metric = self.settings, State(), self.settings["valid_metric"].lower()
        if last_file.exists():
            current, state = read_state(last_file)
            with reading(last_file):
                self.restore(current)
            del current
        while not state.is_done(settings["rounds"], settings["stopping_step"]):
            self.engine.keep(state.best_epoch)
            entry = self.train_round(round_ := len(state.history) + 1)
            due = validates and round_ % min(settings["eval_step"], settings["rounds"]) == 0
            entry["valid"] = self.strategy.score(self.reports(Part.VALID)) if due else {}
            if due and metric not in entry["valid"]:
                raise InputError(f"{metric} cannot be computed on these validation cases. Choose another valid_metric.")
            current = self.snapshot()
            improved = not validates or state.would_be_best(entry["valid"], metric)
            state.history.append(entry)
            if improved:
                state.best_epoch, state.best_weights = round_, current
            write_state(last_file, current, state)
            if improved:
                save_weights(best_file, current)
            del current  # It holds every client's state.
            self.progress.note(_summary(entry, improved))
            self.progress.step(entry)
        self.engine.keep(state.best_epoch)
        self.restore(state.best_weights)
        return state


def _summary(entry: dict[str, Any], improved: bool) -> str:
    parts = [f"{entry['clients']:,} clients", f"{entry['train_seconds']:.1f} s"]
    parts += [f"{entry[key]:,} {key.replace('_', ' ')}" for key in ("dropped_out", "not_finite") if entry[key]]
    parts += [f"loss {entry['loss']:.4f}"] if entry["clients"] else []
    parts += [f"valid {name} {round(value, 4)}" for name, value in entry["valid"].items()]
    return f"Round {entry['step']}: {', '.join(parts)}{' (best)' if improved and entry['valid'] else ''}"

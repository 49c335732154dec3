"""The one federated job. It serves every federated task, on the local engine and on Flower."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from recbole_ext import machine
from recbole_ext.data.dataset import Split
from recbole_ext.errors import Unsupported
from recbole_ext.federated.flower.launch import check_engine, fit_on_flower
from recbole_ext.federated.rounds import Federation, LocalEngine, schedule_of
from recbole_ext.federated.settings import FederatedSettings, PrivacySettings, privacy_warnings
from recbole_ext.federated.strategy import Strategy
from recbole_ext.federated.task import federated_task_of
from recbole_ext.federated.workers import WorkerEngine, worker_count
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs import environment
from recbole_ext.runs.checkpoint import State, read_state, read_weights
from recbole_ext.runs.environment import choose_device, seed_all
from recbole_ext.runs.folder import Run, explaining
from recbole_ext.tasks import RunData


def build_strategy(settings: FederatedSettings, data: RunData, device: torch.device) -> Strategy:
    seed_all(settings["seed"], 0)
    return federated_task_of(settings["model"]).strategy(settings, data, device)


def open_strategy(run: Run, settings: FederatedSettings) -> Strategy:
    """The run's strategy in its state before the first round."""
    strategy = build_strategy(settings, run.data(federated_task_of(settings["model"]).Data), choose_device(settings))
    strategy.prepare(run, SILENT)
    return strategy


def local_federation(settings: FederatedSettings, data: RunData, device: torch.device) -> Federation:
    strategy = federated_task_of(settings["model"]).strategy(settings, data, device)
    return Federation(strategy, LocalEngine(strategy, settings), settings)


def best_federation(run: Run, settings: FederatedSettings, data: RunData, device: torch.device) -> Federation:
    """The server and all clients as they stood after the best round."""
    with torch.random.fork_rng(devices=[]):
        federation = local_federation(settings, data, device)
    with explaining(run.best_file):
        federation.restore(read_weights(run.best_file))
    return federation


class FederatedJob:
    """The `tasks.Job` of a federated task."""

    def __init__(
        self, run: Run, settings: PrivacySettings, data: RunData, device: torch.device, progress: Progress
    ) -> None:
        check_engine(settings)
        machine.prepare_for_training()
        environment.check_weights(lambda chosen, where: build_strategy(chosen, data, where).model, 2, settings, device)
        self._run, self._settings, self._progress, self._device = run, settings, progress, device
        self._stack = ExitStack()
        self._strategy = strategy = build_strategy(settings, data, device)
        if settings["flower_address"] and strategy.not_at_sites:
            raise Unsupported(f"{settings['model']} cannot run on real sites, because {strategy.not_at_sites}.")
        self.schedule = schedule_of(settings, data)
        private = sum(value.nbytes for value in strategy.initial_private().values()) * strategy.n_clients
        copies = 1 if device.type == "cuda" else 2  # A checkpoint has another copy, on the CPU.
        environment.require_memory(
            copies * private, f"the private weights of {strategy.n_clients:,} clients", settings, device
        )

    def fit(self) -> State:
        run, settings, strategy = self._run, self._settings, self._strategy
        for warning in privacy_warnings(settings):
            self._progress.warn(warning)
        strategy.prepare(run, self._progress)
        if settings["engine"] == "flower":
            self._scores_of_sites = fit_on_flower(run, settings, strategy, self._progress)
        if settings["flower_address"]:
            current, state = read_state(run.last_file)
            self.schedule.conclude(state, lambda: current)
            return state
        # If Flower has run the rounds, this only loads its checkpoint.
        self._federation = Federation(strategy, self._engine(), settings, self._progress)
        return self._federation.fit(run.last_file, run.best_file)

    def _engine(self) -> LocalEngine:
        strategy, settings, device = self._strategy, self._settings, self._device
        if (count := worker_count(strategy, settings, device)) == 1:
            return LocalEngine(strategy, settings)
        engine = WorkerEngine(strategy, settings, count, partial(build_strategy, settings, strategy.data, device))
        self._stack.callback(engine.close)
        return engine

    def close(self) -> None:
        self._stack.close()

    def validation(self, state: State) -> dict[str, float]:
        return state.history[state.best_epoch - 1]["valid"]

    def scores(self, state: State) -> dict[str, Any]:
        return self._scores_of_sites if self._settings["flower_address"] else self._local_scores(state)

    def _local_scores(self, state: State) -> dict[str, Any]:
        strategy, federation = self._strategy, self._federation
        strategy.save_cases(reports := federation.reports(Split.TEST), self._run)
        scores = strategy.describe(reports, Split.TEST) | strategy.further_scores(reports, federation.reports)
        if strategy.reports_last_round:
            if is_earlier := state.best_epoch < len(state.history):
                federation.restore(read_state(self._run.last_file)[0])
            scores["test_last_round"] = federation.score(Split.TEST) if is_earlier else scores["test"]
        if isinstance(federation.engine, WorkerEngine):
            scores["peak_memory_mb"] = federation.engine.peak_memory_mb()
        self.close()
        task = federated_task_of(self._settings["model"])
        return scores | federation.details(state) | task.baseline(self._settings, strategy.data, self._device)

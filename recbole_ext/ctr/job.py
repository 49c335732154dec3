"""Takes a federated click run from wherever it stands to its result."""

from typing import Any

import numpy as np
import torch

from recbole_ext.config.settings import Settings
from recbole_ext.ctr.scores import click_metrics, click_rates, intervals
from recbole_ext.ctr.strategy import CentralClicks, ClickStrategy, joined_cases
from recbole_ext.data.agreed import agreed_items
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.display import csv_text
from recbole_ext.federated.flower.launch import check_engine, fit_on_flower
from recbole_ext.federated.local import LocalEngine
from recbole_ext.federated.privacy import guarantee
from recbole_ext.federated.rounds import Federation
from recbole_ext.files import write_atomically, write_json
from recbole_ext.next_item.job import begin, data_of
from recbole_ext.next_item.models.build import choose_device, construct
from recbole_ext.next_item.results import common_summary
from recbole_ext.next_item.training.loop import seed_epoch
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs import memory
from recbole_ext.runs.checkpoint import save_weights
from recbole_ext.runs.folder import Run


def _strategy(settings: Settings, data: Dataset, device: torch.device) -> ClickStrategy:
    kind = CentralClicks if settings["federation"] == "central" else ClickStrategy
    return kind(construct(settings, data, device), data, settings, device)


def open_strategy(run: Run, settings: Settings) -> ClickStrategy:
    """As it stands before the run's first round."""
    seed_epoch(settings["seed"], 0)
    return _strategy(settings, run.data(), choose_device(settings))


def build_federation(
    settings: Settings, data: Dataset, device: torch.device, progress: Progress = SILENT
) -> Federation:
    strategy = _strategy(settings, data, device)
    return Federation(strategy, LocalEngine(strategy, settings), settings, progress)


def _federation_that_fits(settings: Settings, data: Dataset, device: torch.device, progress: Progress) -> Federation:
    with memory.building(lambda chosen: construct(chosen, data, torch.device("cpu")), settings, device):
        seed_epoch(settings["seed"], 0)
        strategy = _strategy(settings, data, device)
        memory.check_clients(strategy.initial_private().values(), strategy.n_clients, settings, device)
        lengths = np.sort(strategy.batches.lengths(np.unique(strategy.last_target)))
        memory.check_click_batches(strategy.model, lengths, settings, device)
        return Federation(strategy, LocalEngine(strategy, settings), settings, progress)


def click_report(federation: Federation, data: Dataset, part: Part) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The part's scores beside those of each user's click rate; and its cases."""
    settings, name, reports = federation.settings, part.name.lower(), federation.reports(part)
    cases = joined_cases(reports)
    truth, rates = (cases["label"], cases["user"]), click_rates(data)[cases["user"]]
    labels = {"threshold": settings["threshold"]} if settings["threshold"] else {}
    return {
        "protocol": {"split": data.split, "mode": "labeled", "past_labels": settings["past_labels"], **labels},
        name: federation.strategy.score(reports),
        f"{name}_click_rate": click_metrics(rates, *truth, settings["metric_decimal_place"]),
        f"{name}_intervals": intervals(cases["probability"], rates, *truth, settings["eval_seed"]),
    }, cases


def complete(run: Run, settings: Settings, progress: Progress) -> dict[str, Any]:
    check_engine(settings)
    if settings["flower_address"]:
        if not run.manifest_file.exists():
            run.save_data(agreed_items(settings), torch.get_num_threads())
        fit_on_flower(run, settings, progress)
        return run.result()
    device, data = choose_device(settings), data_of(run, settings, progress)
    federation = _federation_that_fits(settings, data, device, progress)
    validates = settings["eval_step"] > 0 and len(data.targets(Part.VALID)) > 0
    if settings["laplace_noise"]:
        progress.warn("laplace_noise is the paper's noise on uploads. It gives no privacy guarantee.")
    with begin(run, data, settings, device, validates, progress):
        if settings["engine"] == "flower":  # It leaves no round for the next line to run.
            fit_on_flower(run, settings, progress)
        state = federation.fit(run.last_file, run.best_file, validates)
        save_weights(run.best_file, state.best_weights)  # A crash may have come between the two files.
        report, cases = click_report(federation, data, Part.TEST)
        users = [data.user_tokens[user] for user in cases["user"]]
        items = [data.item_tokens[item] for item in data.items[data.targets(Part.TEST)]]
        rows = zip(users, items, cases["label"].tolist(), cases["probability"].tolist(), strict=True)
        write_atomically(run.predictions_file, csv_text([("user", "item", "label", "probability"), *rows]))
        details = {"engine": settings["engine"], "federation": settings["federation"], "features": data.feature_names}
        details["targets_per_round"] = federation.strategy.n_targets
        details["privacy"] = guarantee(settings, len(state.history))
        result = common_summary(settings, data, state, device, report | details)
    write_json(run.result_file, result)
    return result

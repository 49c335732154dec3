"""Takes a sensing run from wherever it stands to its result."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from recbole_ext import registry
from recbole_ext.config.settings import Settings
from recbole_ext.data.agreed import agreed_samples
from recbole_ext.data.dataset import Part
from recbole_ext.display import csv_text
from recbole_ext.errors import InputError
from recbole_ext.federated.flower.launch import check_engine, fit_on_flower
from recbole_ext.federated.local import LocalEngine
from recbole_ext.federated.messages import Report
from recbole_ext.federated.rounds import Federation
from recbole_ext.files import write_atomically, write_json
from recbole_ext.next_item.job import begin
from recbole_ext.next_item.models.build import choose_device
from recbole_ext.next_item.results import common_summary
from recbole_ext.next_item.training.loop import seed_epoch
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs import memory
from recbole_ext.runs.checkpoint import load_weights, read_state, save_weights, snapshot
from recbole_ext.runs.folder import Run
from recbole_ext.sensing import scoring
from recbole_ext.sensing.loading import load_samples
from recbole_ext.sensing.network import Network
from recbole_ext.sensing.partitions import KEYS
from recbole_ext.sensing.pretraining import pretrain
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.strategies.fedavg import FedAvg


def build_network(settings: Settings, data: Samples, device: torch.device) -> Network:
    return Network(settings, data.shape, len(data.classes)).to(device)


def build_strategy(settings: Settings, data: Samples, network: Network) -> FedAvg:
    return registry.find(settings["model"]).load()(network, data, settings)


def build_federation(settings: Settings, data: Samples, network: Network, progress: Progress = SILENT) -> Federation:
    strategy = build_strategy(settings, data, network)
    return Federation(strategy, LocalEngine(strategy, settings), settings, progress)


def open_strategy(run: Run, settings: Settings) -> FedAvg:
    """As it stands before the run's first round."""
    seed_epoch(settings["seed"], 0)
    network = build_network(settings, data := run.data(Samples), choose_device(settings))
    if settings["pretrain_epochs"]:
        load_weights(run.pretrained_file, network)
    return build_strategy(settings, data, network)


def _check_memory(settings: Settings, data: Samples, network: Network, device: torch.device) -> None:
    with torch.random.fork_rng(devices=[]):
        strategy = build_strategy(settings, data, network)
    memory.check_clients(strategy.initial_private().values(), strategy.n_clients, settings, device)
    counts = np.unique(data.clients[data.training_rows()], return_counts=True)[1]
    samples = counts.sum(keepdims=True) if len(strategy.trainable) == 1 else counts  # One client may hold them all.
    memory.check_sensing_batches(network, samples, settings, device)


def _pretraining_data(settings: Settings, data: Samples, progress: Progress) -> Samples:
    if settings["pretrain_dataset"] in (None, settings["dataset"]) and not settings["flower_address"]:
        return data
    whole = {f"holdout_{key}s": None for key in KEYS}
    other = load_samples(settings | whole | {"dataset": settings["pretrain_dataset"]}, progress)
    if other.shape != data.shape:
        raise InputError(f"pretrain_dataset has samples of shape {other.shape}, and these have {data.shape}.")
    return replace(other, mean=data.mean, deviation=data.deviation)


def sensing_report(
    reports: list[Report], data: Samples, settings: Settings, part: Part, names: list[str] | None = None
) -> dict[str, Any]:
    name, holdouts = part.name.lower(), [f"holdout_{key}s" for key in KEYS]
    protocol = {"split": "in order, within each client and class", "mode": "macro-F1", "clients": data.partition}
    protocol |= {
        key: settings[key] for key in ("test_share", "valid_share", "matching", *holdouts) if settings.get(key)
    }
    report = {"protocol": protocol, name: scoring.scores(reports, settings), "classes": data.classes}
    if cosine := scoring.scores(reports, settings, cosine=True):
        report[f"{name}_cosine"] = cosine
    details = scoring.details(reports, names or data.client_names, settings)
    return report | {f"{name}_{key}": value for key, value in details.items()}


def complete(run: Run, settings: Settings, progress: Progress) -> dict[str, Any]:
    check_engine(settings)
    device, at_sites = choose_device(settings), bool(settings["flower_address"])
    if run.manifest_file.exists():
        data = run.data(Samples)
    else:
        data = agreed_samples(settings) if at_sites else load_samples(settings, progress)
    with memory.building(lambda chosen: build_network(chosen, data, torch.device("cpu")), settings, device):
        seed_epoch(settings["seed"], 0)
        network = build_network(settings, data, device)
        if not at_sites:
            _check_memory(settings, data, network, device)
    pretrains = settings["pretrain_epochs"] and not run.pretrained_file.exists()
    unlabelled = _pretraining_data(settings, data, progress) if pretrains else None
    validates = settings["eval_step"] > 0 and len(data.pooled_rows(Part.VALID)) > 0
    with begin(run, data, settings, device, validates, SILENT if at_sites else progress):
        if unlabelled:
            pretrain(network, unlabelled, settings, progress)
            save_weights(run.pretrained_file, snapshot(network))
        elif settings["pretrain_epochs"]:
            load_weights(run.pretrained_file, network)
        if settings["engine"] == "flower":  # It leaves no round to run below.
            fit_on_flower(run, settings, progress)
        if at_sites:
            return run.result()
        federation = build_federation(settings, data, network, progress)
        state = federation.fit(run.last_file, run.best_file, validates)
        save_weights(run.best_file, state.best_weights)  # A crash may have come between the two files.
        state.best_weights = {}
        reports = federation.reports(Part.TEST)
        write_atomically(run.confusion_file, csv_text(scoring.confusion_rows(reports, data.client_names, data.classes)))
        scores = sensing_report(reports, data, settings, Part.TEST)
        if state.best_epoch < len(state.history):
            federation.restore(read_state(run.last_file)[0])
            reports = federation.reports(Part.TEST)
        scores["test_last_round"] = scoring.scores(reports, settings)
        scores["engine"] = settings["engine"]
        scores["parameters"] = sum(weight.numel() for weight in network.parameters())
        result = common_summary(settings, data, state, device, scores)
    write_json(run.result_file, result)
    return result

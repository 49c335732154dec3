"""The ServerApp's work: meet the sites, and run the round loop."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from recbole_ext import machine
from recbole_ext.data.dataset import Part
from recbole_ext.federated.flower.engine import FlowerEngine, SimulatedSites, Site
from recbole_ext.federated.flower.exchange import Exchange, Packet, as_arrays
from recbole_ext.federated.flower.launch import shard_folder
from recbole_ext.federated.flower.site_folder import shard_clients
from recbole_ext.federated.job import open_strategy
from recbole_ext.federated.local import LocalEngine
from recbole_ext.federated.rounds import Federation
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import Strategy
from recbole_ext.files import write_json
from recbole_ext.progress import Progress
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import FORMAT, Run, read_record, reading

# Sites get these values in place of the real ones. Each site draws its own seed, and paths are private.
_KEPT_BACK = {"seed": 0, "data_path": None, "checkpoint_dir": "runs", "flower_certificates": None}


def _meet(grid: Grid, run: Run, settings: FederatedSettings, strategy: Strategy, progress: Progress) -> Exchange:
    """Wait for the sites. Those that join first are fixed for the whole run, in the order of their names."""
    if not run.sites_file.exists():
        name = f"{run.folder.absolute().name.lstrip('.')}-{secrets.token_hex(3)}"
        write_json(run.sites_file, {"format": FORMAT, "run": name, "sites": {}})
    with reading(run.sites_file):
        record = read_record(run.sites_file, FORMAT)
        metadata = {"ask": "hello", "run": record["run"], "started": bool(record["sites"])}
    arrays, texts = strategy.data.stored()
    arrays = {f"vocabulary/{name}": value for name, value in arrays.items()}
    metadata |= {"settings": {**settings, **_KEPT_BACK}, "vocabulary": texts}
    hello = Packet(metadata, arrays | as_arrays(strategy.initial_private(), "private/"))
    exchange = Exchange(grid, hello, settings["flower_timeout"], progress)
    if not record["sites"]:
        progress.note(f"Waiting for {settings['flower_sites']} sites.")
        exchange.gather(settings["flower_sites"])
        record["sites"], metadata["started"] = dict(sorted(exchange.met.items())), True
        write_json(run.sites_file, record, indent=None)
    exchange.met = record["sites"]
    return exchange


def _deploy(
    grid: Grid, run: Run, settings: FederatedSettings, strategy: Strategy, progress: Progress
) -> dict[str, Any]:
    exchange, device = _meet(grid, run, settings, strategy, progress), choose_device(settings)
    roster, sites, trainable, first = dict(exchange.met), {}, [], 0
    for name, site in roster.items():
        sites[name] = Site(range(first, first + site["clients"]), first)
        trainable += [first + client for client in site["trainable"]]
        first += site["clients"]
    strategy.n_clients, strategy.trainable = first, np.array(trainable, np.int64)
    strategy.n_targets = sum(site["targets"] for site in roster.values())
    progress.note(f"{first:,} clients at {len(sites)} sites. Each keeps its part in {exchange.hello.metadata['run']}.")
    federation = Federation(strategy, engine := FlowerEngine(exchange, sites, device), settings, progress)
    state = federation.fit(run.last_file, run.best_file)
    names = [f"{name}/{number + 1}" for name, site in sites.items() for number in range(len(site.clients))]
    return federation.test_scores(federation.reports(Part.TEST), state, names) | {
        "counts": {"clients": first, "train_targets": strategy.n_targets},
        "sites": {name: {"clients": len(sites[name].clients), "tested": name in engine.answered} for name in sites},
        "site_run": exchange.hello.metadata["run"],
        "peak_memory_mb": machine.peak_memory_mb(),
    }


def serve(grid: Grid, run: Run, scratch: Path, progress: Progress) -> dict[str, Any]:
    """Runs the rounds. For real sites it returns the test scores too, because only they can compute those."""
    settings = run.settings()
    strategy = open_strategy(run, settings)
    if settings["flower_address"]:
        return _deploy(grid, run, settings, strategy, progress)
    count = settings["flower_sites"]
    exchange = Exchange(grid, Packet({"ask": "hello", "run": "shard"}), settings["flower_timeout"], progress)
    sites = {str(index + 1): Site(shard_clients(strategy.n_clients, index, count), 0) for index in range(count)}
    folders = [shard_folder(scratch, index) for index in range(count)]
    engine = SimulatedSites(exchange, sites, choose_device(settings), folders)
    engine.restore(LocalEngine(strategy, settings).snapshot())
    Federation(strategy, engine, settings, progress).fit(run.last_file, run.best_file)
    return {}

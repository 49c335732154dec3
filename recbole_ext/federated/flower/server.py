"""The ServerApp's work: meet the sites, and run the round loop. The clients' private state never reaches it."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from flwr.serverapp import Grid

from recbole_ext import machine
from recbole_ext.data.dataset import Split
from recbole_ext.federated.flower.exchange import Exchange, Packet, as_arrays
from recbole_ext.federated.flower.launch import shard_folder
from recbole_ext.federated.flower.site import as_tensors
from recbole_ext.federated.flower.site_folder import States, shard_clients
from recbole_ext.federated.job import open_strategy
from recbole_ext.federated.rounds import Federation, LocalEngine
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import BY_CLIENT, Broadcast, Report, Strategy, Tensors, Upload, join
from recbole_ext.federated.task import SITES
from recbole_ext.files import write_json
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import save_weights
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import FORMAT, Run, read_record, reading

_AT = "round at the sites"
# Sites get these values in place of the real ones. Each site draws its own seed, and paths are private.
_KEPT_BACK = {"seed": 0, "data_path": None, "checkpoint_dir": "runs", "flower_certificates": None}


@dataclass(frozen=True)
class Site:
    """Which of the federation's clients one site holds."""

    clients: range  # As the server numbers them.
    shift: int  # The server's index of a client minus the site's index of it.


class FlowerEngine:
    """Sends each round's broadcast to the sites, and turns their replies into uploads and reports."""

    patient = False  # Whether a round waits for a site that is offline. The test scores always do.

    def __init__(self, exchange: Exchange, sites: dict[str, Site], device: torch.device) -> None:
        self._exchange, self._sites, self._device = exchange, sites, device
        self._at = self._keep = 0  # The round of the clients' current state, and the best round.
        self.answered: list[str] = []  # The sites in the latest report.

    def _ask(
        self, broadcast: Broadcast, metadata: dict[str, dict[str, Any]], patient: bool
    ) -> Iterator[tuple[str, Packet]]:
        def request(name: str) -> Packet:
            site, run = self._sites[name], self._exchange.hello.metadata["run"]
            rows = slice(site.shift, site.clients.stop)
            own = {key: value[rows] for key, value in broadcast.tensors.items() if key.startswith(BY_CLIENT)}
            common = {"run": run, "round": broadcast.round, "at": self._at, "keep": self._keep}
            return Packet(common | metadata[name], as_arrays(broadcast.tensors | own))

        return self._exchange.ask(list(metadata), request, patient)

    def train(self, broadcast: Broadcast, clients: np.ndarray) -> Iterator[Upload]:
        metadata = {}
        for name, site in self._sites.items():
            own = clients[(site.clients.start <= clients) & (clients < site.clients.stop)]
            metadata[name] = {"ask": "train", "clients": (own - site.shift).tolist()}
        for name, reply in self._ask(broadcast, metadata, self.patient):
            if reply.arrays:
                updates, extra = (as_tensors(reply.section(part), self._device) for part in ("updates/", "metadata/"))
                who, loss = (torch.tensor(reply.arrays[key], device=self._device) for key in ("clients", "loss"))
                yield Upload(who + self._sites[name].shift, updates, loss, extra)
        self._at = broadcast.round

    def report(self, broadcast: Broadcast, part: Split) -> list[Report]:
        metadata = {name: {"ask": "report", "part": int(part)} for name in self._sites}
        replies, reports = dict(self._ask(broadcast, metadata, self.patient or part == Split.TEST)), []
        self.answered = [name for name in self._sites if name in replies]
        for name in self.answered:
            if values := as_tensors(replies[name].arrays, torch.device("cpu")):
                values |= {"client": values["client"] + self._sites[name].shift} if "client" in values else {}
                reports.append(Report(values))
        return reports

    def keep(self, round_: int) -> None:
        self._keep = round_

    def snapshot(self) -> Tensors:
        return {_AT: torch.tensor(self._at)}

    def restore(self, snapshot: Tensors) -> None:
        self._at = int(snapshot[_AT])


class SimulatedSites(FlowerEngine):
    """Sites on this machine. Their files can be read, so checkpoints are complete and equal the local engine's."""

    patient = True  # A node that stops is started again.

    def __init__(self, exchange: Exchange, sites: dict[str, Site], device: torch.device, folders: list[Path]) -> None:
        super().__init__(exchange, sites, device)
        self._states = [States(folder) for folder in folders]

    def snapshot(self) -> Tensors:
        return join([safetensors.torch.load_file(states.as_of(self._at) or "") for states in self._states])

    def restore(self, snapshot: Tensors) -> None:
        self._at = 0
        for states, site in zip(self._states, self._sites.values(), strict=True):
            states.keep_only()
            rows = slice(site.clients.start, site.clients.stop)
            save_weights(states.path(0), {name: value[rows].clone() for name, value in snapshot.items()})


def _meet(grid: Grid, run: Run, settings: FederatedSettings, strategy: Strategy, progress: Progress) -> Exchange:
    """Wait for the sites. Those that join first are fixed for the whole run, in the order of their names."""
    if not (path := run.folder / SITES).exists():
        name = f"{run.folder.absolute().name.lstrip('.')}-{secrets.token_hex(3)}"
        write_json(path, {"format": FORMAT, "run": name, "sites": {}})
    with reading(path):
        record = read_record(path)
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
        write_json(path, record, indent=None)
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
    return federation.test_scores(federation.reports(Split.TEST), state, names) | {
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

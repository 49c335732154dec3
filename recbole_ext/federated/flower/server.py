"""The server's work on Flower: meet the sites, and run the round loop on their totals."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from flwr.serverapp import Grid

from recbole_ext.data.dataset import Split
from recbole_ext.errors import ProcessFailed, quoted, some
from recbole_ext.federated.flower import secure
from recbole_ext.federated.flower.exchange import ROWS, SUMS, Exchange, Packet, as_arrays
from recbole_ext.federated.flower.site import as_tensors
from recbole_ext.federated.flower.site_folder import SiteFolder, States, shard_clients
from recbole_ext.federated.messages import Broadcast, Tensors, Totals, join
from recbole_ext.federated.rounds import TRAINED_WITHOUT, Federation, LocalEngine
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import Strategy
from recbole_ext.federated.task import SITES
from recbole_ext.files import write_json
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import save_weights
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import FORMAT, Run, read_record, reading
from recbole_ext.runs.schedule import VALIDATED_WITHOUT

_AT = "round at the sites"
_ATTEMPTS = 3  # At secure aggregation, which fails if too many sites are lost while it runs.
# Sites get these values in place of the real ones. Each site draws its own seed, and paths are private.
_KEPT_BACK = {"seed": 0, "data_path": None, "checkpoint_dir": "runs", "flower_certificates": None}


@dataclass(frozen=True)
class Site:
    """Which of the federation's clients one site holds."""

    clients: range  # As the server numbers them.
    shift: int  # The server's index of a client minus the site's index of it.


class FlowerEngine:
    """Sends each round's broadcast to the sites, and adds up their replies."""

    patient = False  # Whether a round waits for a site that is offline. The test scores always do.

    def __init__(self, exchange: Exchange, sites: dict[str, Site], strategy: Strategy, device: torch.device) -> None:
        self._exchange, self._sites, self._strategy, self._device = exchange, sites, strategy, device
        self._at = self._keep = 0  # The round of the clients' current state, and the best round.
        self.masked, self._answered = len(sites) >= secure.LEAST_SITES, set(sites)

    def _totals(self, broadcast: Broadcast, own: dict[str, dict[str, Any]], patient: bool) -> Totals:
        """`own` has what each site is asked."""
        common = {"run": self._exchange.hello.metadata["run"], "round": broadcast.round, "masked": self.masked}
        common, arrays = common | {"at": self._at, "keep": self._keep}, as_arrays(broadcast.tensors)
        for _ in range(_ATTEMPTS):
            asked = self._exchange.ask(
                [*own], lambda name: Packet(common | own[name], arrays), patient, 1 + self.masked
            )
            replies = sorted(asked, key=lambda reply: reply[0])  # So that their order of arrival changes no rounding.
            sums = [reply.section(SUMS) for _, _, reply in replies]
            if self.masked:
                layout = {name: x for _, _, reply in replies for name, x in reply.metadata["layout"].items()}
                found = secure.total(self._exchange.send_and_receive, [node for _, node, _ in replies], layout)
                if not found or (self.patient and len(found[1]) < len(replies)):
                    continue
                sums, replies = [found[0]], [reply for reply in replies if reply[1] in found[1]]
            self._answered = {name for name, _, _ in replies}
            rows = (reply.section(ROWS) for _, _, reply in replies)
            totals = Totals(rows=[as_tensors(part, self._device) for part in rows if part])
            for part in sums:
                totals.add(as_tensors(part, self._device))
            return totals
        advice = "The sites' logs say why. Go on with `recx train --resume`."
        raise ProcessFailed(f"Secure aggregation failed {_ATTEMPTS} times.", advice)

    def train(self, broadcast: Broadcast, clients: np.ndarray, advance: Callable[[float], None]) -> Totals:
        asked = {}
        for name, site in self._sites.items():
            own = clients[(site.clients.start <= clients) & (clients < site.clients.stop)]
            asked[name] = {"ask": "train", "clients": (own - site.shift).tolist()}
        totals, self._at = self._totals(broadcast, asked, self.patient), broadcast.round
        advance(len(clients))
        return totals

    def tally(self, broadcast: Broadcast, part: Split) -> Tensors:
        asked = {name: {"ask": "tally", "part": int(part)} for name in self._sites}
        return self._totals(broadcast, asked, self.patient or part == Split.TEST).sums

    def score(self, broadcast: Broadcast, part: Split) -> dict[str, float]:
        return self._strategy.score_tally(self.tally(broadcast, part))

    def absent(self) -> list[str]:
        return [name for name in self._sites if name not in self._answered]

    def keep(self, round_: int) -> None:
        self._keep = round_

    def snapshot(self) -> Tensors:
        return {_AT: torch.tensor(self._at)}

    def restore(self, snapshot: Tensors) -> None:
        self._at = int(snapshot[_AT])


class SimulatedSites(FlowerEngine):
    """Sites on this machine. Their files can be read, so checkpoints are complete and equal the local engine's."""

    patient = True  # A node that stops is started again.

    def __init__(self, exchange: Exchange, folders: list[SiteFolder], strategy: Strategy, device: torch.device) -> None:
        shards = (shard_clients(strategy.n_clients, index, len(folders)) for index in range(len(folders)))
        sites = {folder.name: Site(shard, 0) for folder, shard in zip(folders, shards, strict=True)}
        super().__init__(exchange, sites, strategy, device)
        self._states = [States(folder.path) for folder in folders]
        exchange.met = {folder.name: {"identity": folder.identity} for folder in folders}  # No other node can join.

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
    metadata |= {"settings": {**settings, **_KEPT_BACK}, "vocabulary": texts, "source": run.provenance().source}
    hello = Packet(metadata, arrays | as_arrays(strategy.initial_private(), "private/"))
    exchange = Exchange(grid, hello, settings["flower_timeout"], progress, lambda: None)
    if not record["sites"]:
        progress.note(f"Waiting for {settings['flower_sites']} sites.")
        exchange.gather(settings["flower_sites"])
        record["sites"], metadata["started"] = dict(sorted(exchange.met.items())), True
        write_json(path, record, indent=None)
    exchange.met = record["sites"]
    return exchange


def _losses(history: list[dict[str, Any]], untested: list[str]) -> dict[str, Any]:
    """The result's `lost_sites`, with the rounds that each missed, and the `warnings` that say so."""
    missed: dict[str, list[int]] = {name: [] for name in untested}
    for entry in history:
        for name in {*entry.get(TRAINED_WITHOUT, ()), *entry.get(VALIDATED_WITHOUT, ())}:
            missed.setdefault(name, []).append(entry["step"])
    warnings = [
        f"The site {quoted(name)} was lost in {len(rounds):,} of {len(history):,} rounds ({some(rounds)})."
        for name, rounds in sorted(missed.items())
        if rounds
    ]
    if partial := [entry for entry in history if VALIDATED_WITHOUT in entry]:
        none_whole = len(partial) == sum(bool(entry["valid"]) for entry in history)
        outcome = (
            "That is every validation, so the last round is kept" if none_whole else "They could not be the one kept"
        )
        warnings.append(f"Rounds validated without a lost site: {some(entry['step'] for entry in partial)}. {outcome}.")
    warnings += [f"The site {quoted(name)} was lost at the end, so the test scores leave it out." for name in untested]
    return {"lost_sites": missed, "warnings": warnings} if missed else {}


def deploy(grid: Grid, run: Run, settings: FederatedSettings, strategy: Strategy, progress: Progress) -> dict[str, Any]:
    """Runs the rounds on real sites. Returns the task's part of result.json, which only they can compute."""
    exchange, device = _meet(grid, run, settings, strategy, progress), choose_device(settings)
    roster, sites, trainable, first = dict(exchange.met), {}, [], 0
    for name, site in roster.items():
        sites[name] = Site(range(first, first + site["clients"]), first)
        trainable += [first + client for client in site["trainable"]]
        first += site["clients"]
    strategy.n_clients, strategy.trainable = first, np.array(trainable, np.int64)
    strategy.n_targets = sum(site["targets"] for site in roster.values())
    progress.note(f"{first:,} clients at {len(sites)} sites. Each keeps its part in {exchange.hello.metadata['run']}.")
    federation = Federation(strategy, engine := FlowerEngine(exchange, sites, strategy, device), settings, progress)
    for name in (name for name, site in roster.items() if len(site["trainable"]) == 1 and not engine.masked):
        progress.warn(
            f"The site {quoted(name)} has one client, whose update this server sees. Three sites would hide it."
        )
    state = federation.fit(run.last_file, run.best_file)
    scores = strategy.describe_tally(engine.tally(strategy.broadcast(federation.server, 0), Split.TEST), Split.TEST)
    untested = engine.absent()
    return (
        scores
        | federation.details(state)
        | _losses(state.history, untested)
        | {
            "counts": {"clients": first, "train_targets": strategy.n_targets},
            "sites": {name: {"clients": len(sites[name].clients), "tested": name not in untested} for name in sites},
            "secure_aggregation": engine.masked,
            "site_run": exchange.hello.metadata["run"],
        }
    )


def simulate(
    grid: Grid,
    run: Run,
    settings: FederatedSettings,
    strategy: Strategy,
    folders: list[SiteFolder],
    watch: Callable[[], None],
    progress: Progress,
) -> None:
    """Runs the rounds on sites that each hold a share of the run's own clients."""
    exchange = Exchange(grid, Packet({"ask": "hello", "run": "shard"}), settings["flower_timeout"], progress, watch)
    engine = SimulatedSites(exchange, folders, strategy, choose_device(settings))
    engine.restore(LocalEngine(strategy, settings).snapshot())
    Federation(strategy, engine, settings, progress).fit(run.last_file, run.best_file)

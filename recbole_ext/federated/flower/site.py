"""What a site does with each request. The strategy and the local engine do the work."""

import secrets
import sys

import numpy as np
import safetensors.torch
import torch

from recbole_ext import machine
from recbole_ext.data.dataset import Split
from recbole_ext.display import printable
from recbole_ext.errors import Damaged, Mismatch, RecxError, Stale, Unsupported, some
from recbole_ext.federated.flower.exchange import ROWS, SUMS, Arrays, Packet, as_arrays
from recbole_ext.federated.flower.site_folder import SiteFolder, States, shard_clients
from recbole_ext.federated.job import open_strategy
from recbole_ext.federated.messages import Broadcast, Report, Tensors, join
from recbole_ext.federated.privacy import secret_generator
from recbole_ext.federated.rounds import Federation, LocalEngine
from recbole_ext.federated.task import federated_task_of
from recbole_ext.io.dataset_files import check_name
from recbole_ext.runs.checkpoint import save_weights
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import Run, reading
from recbole_ext.runs.provenance import Provenance, differing
from recbole_ext.tasks import restore, users_classes
from recbole_ext.user_models import importing
from recbole_ext.user_models.source import source_digests

# What a site takes in place of the server's settings, unless it gives its own.
_AT_A_SITE = {"engine": "local", "flower_address": None, "flower_certificates": None, "flower_insecure": False}
_AT_A_SITE |= {"device": "auto", "offline": True}


def as_tensors(arrays: Arrays, device: torch.device) -> Tensors:
    return {name: torch.tensor(value, device=device) for name, value in arrays.items()}


def _join_run(run: Run, folder: SiteFolder, hello: Packet) -> None:
    """Store this site's own data as a run. It draws its own seed, which the server does not learn."""
    theirs = hello.metadata["settings"]
    importing.require_trust(theirs["model"])
    task = federated_task_of(theirs["model"])
    own = {key: value for key, value in {**task.site_settings, **folder.settings}.items() if key in theirs}
    if limit := theirs["clip_update"]:  # The server sees no single update, so its guarantee rests on this.
        own["clip_update"] = min(limit, own.get("clip_update") or limit)
    settings = restore(theirs | _AT_A_SITE | {"seed": secrets.randbits(32)} | own)
    if changed := differing(source := source_digests(users_classes(settings)), hello.metadata["source"]):
        raise Mismatch(f"This site and the coordinator have different versions of {some(changed)}.")
    data = task.site_data(settings, task.Data.from_stored(hello.section("vocabulary/"), hello.metadata["vocabulary"]))
    run.folder.mkdir(exist_ok=True)
    first = as_tensors(hello.section("private/"), torch.device("cpu"))
    save_weights(States(run.folder).path(0), first)
    run.save_data(settings, data, torch.get_num_threads(), Provenance(source=source))


def _shuffled(rows: Tensors) -> Tensors:
    """In a secret order, which is the same for tensors of the same length."""
    orders = {len(value): secret_generator().permutation(len(value)) for value in rows.values()}
    return {name: value[orders[len(value)]] for name, value in rows.items()}


class _Work:
    """One run at one site."""

    def __init__(self, folder: SiteFolder, request: Packet) -> None:
        self.name, shard = request.metadata["run"], folder.shard
        check_name(self.name)
        self.run = Run(folder.path.joinpath(shard["run"] if shard else self.name))
        if request.metadata["ask"] == "hello" and not self.run.manifest_file.exists():
            if request.metadata["started"]:
                raise Damaged(
                    f"{self.run.folder} is gone, and with it this site's private state.", path=self.run.folder
                )
            _join_run(self.run, folder, request)
        self.settings, self._is_real = self.run.settings(), not shard
        if self._is_real and (edited := self.run.provenance().source_change(self.settings["model"])):
            raise Stale(f"{edited} since {self.run.folder} began. Undo the change.", what="source")
        self.strategy, self.device = open_strategy(self.run, self.settings), choose_device(self.settings)
        if self._is_real and self.strategy.not_at_sites:
            raise Unsupported(f"{self.settings['model']} cannot run here, because {self.strategy.not_at_sites}.")
        hosted = shard_clients(self.strategy.n_clients, shard["index"], shard["count"]) if shard else None
        self.engine = LocalEngine(self.strategy, self.settings, hosted)
        self.states = States(folder.path if shard else self.run.folder)

    def hello(self, request: Packet) -> Packet:
        strategy, trainable = self.strategy, np.sort(self.strategy.trainable).tolist()
        return Packet({"clients": strategy.n_clients, "trainable": trainable, "targets": strategy.n_targets})

    def _restored(self, request: Packet) -> Broadcast:
        """Restore the clients' state of the server's current round, and return the broadcast."""
        path = self.states.as_of(request.metadata["at"]) or self.states.path(0)
        with reading(path):
            self.engine.restore(self.strategy.initial_private() | safetensors.torch.load_file(path))
        return Broadcast(request.metadata["round"], as_tensors(request.arrays, self.device))

    def train(self, request: Packet) -> Packet:
        broadcast, clients = self._restored(request), self.strategy.trainable
        self.states.keep_only(request.metadata["at"], request.metadata["keep"])
        totals = self.engine.train(broadcast, clients[np.isin(clients, request.metadata["clients"])], lambda done: None)
        save_weights(self.states.path(broadcast.round), self.engine.snapshot())
        return Packet({}, as_arrays(totals.sums, SUMS) | as_arrays(_shuffled(join(totals.rows)), ROWS))

    def tally(self, request: Packet) -> Packet:
        broadcast, part = self._restored(request), Split(request.metadata["part"])
        reports = self.engine.report(broadcast, part)
        if self._is_real and part == Split.TEST:
            self._finish(broadcast, request.metadata["at"], reports)
        return Packet({}, as_arrays(self.strategy.tally(reports), SUMS) if reports else {})

    def _finish(self, broadcast: Broadcast, round_: int, reports: list[Report]) -> None:
        """Make the site's folder an ordinary run, with the scores of its own clients, for whom it can predict."""
        federation = Federation(self.strategy, self.engine, self.settings)
        federation.server = federation.server | broadcast.tensors
        self.run.save_records(self.settings)  # It may have been finished before.
        save_weights(self.run.best_file, federation.snapshot())
        self.strategy.save_cases(reports, self.run)
        result = {key: self.settings[key] for key in ("model", "dataset", "seed")}
        result |= {"counts": self.strategy.data.counts(), "valid": {}, "best_step": round_, "history": []}
        self.run.save_result(result | self.strategy.describe(reports, Split.TEST))


class Site:
    """It keeps its latest run open."""

    def __init__(self, folder: SiteFolder) -> None:
        self._folder = folder
        self._work: _Work | None = None

    def _respond(self, request: Packet) -> Packet:
        if not self._work or self._work.name != request.metadata["run"] or request.metadata["ask"] == "hello":
            machine.prepare_for_training()
            self._work = _Work(self._folder, request)
        work = self._work
        with machine.kernels_of(work.settings):
            return {"hello": work.hello, "train": work.train, "tally": work.tally}[request.metadata["ask"]](request)

    def answer(self, request: Packet) -> Packet:
        """A real site does not send the reason for a failure, which could quote its data."""
        named = {"name": self._folder.name, "identity": self._folder.identity}
        try:
            reply = self._respond(request)
        except Exception as error:
            reason = str(error) if isinstance(error, RecxError) else importing.describe(error)
            sys.stderr.write(f"Error: {printable(reason)}\n")  # The node's log.
            return Packet(named | {"failed": reason if self._folder.shard else "Its own log says why."})
        return Packet(named | reply.metadata, reply.arrays)

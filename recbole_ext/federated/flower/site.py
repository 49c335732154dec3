"""What a site does with each request. The strategy and the local engine do the work."""

import secrets
from typing import Any

import numpy as np
import safetensors.torch
import torch

from recbole_ext import machine
from recbole_ext.data.dataset import Split
from recbole_ext.errors import Damaged
from recbole_ext.federated.flower.exchange import Arrays, Packet, as_arrays
from recbole_ext.federated.flower.site_folder import SiteFolder, States, shard_clients
from recbole_ext.federated.job import open_strategy
from recbole_ext.federated.rounds import Federation, LocalEngine
from recbole_ext.federated.strategy import Broadcast, Tensors, Upload, join
from recbole_ext.federated.task import federated_task_of
from recbole_ext.io.dataset_files import check_name
from recbole_ext.runs.checkpoint import save_weights
from recbole_ext.runs.environment import choose_device
from recbole_ext.runs.folder import Run, reading
from recbole_ext.runs.provenance import Provenance
from recbole_ext.tasks import restore

# What a site takes in place of the server's settings, unless it gives its own.
_AT_A_SITE = {"engine": "local", "flower_address": None, "flower_certificates": None, "flower_insecure": False}
_AT_A_SITE |= {"device": "auto", "offline": True}


def as_tensors(arrays: Arrays, device: torch.device) -> Tensors:
    return {name: torch.tensor(value, device=device) for name, value in arrays.items()}


def _join_run(run: Run, folder: SiteFolder, hello: Packet) -> None:
    """Store this site's own data as a run. It draws its own seed, which the server does not learn."""
    theirs = hello.metadata["settings"]
    task = federated_task_of(theirs["model"])
    own = {key: value for key, value in folder.settings.items() if key in theirs}
    settings = restore(theirs | _AT_A_SITE | {**task.site_settings, "seed": secrets.randbits(32)} | own)
    data = task.site_data(settings, task.Data.from_stored(hello.section("vocabulary/"), hello.metadata["vocabulary"]))
    run.folder.mkdir(exist_ok=True)
    first = as_tensors(hello.section("private/"), torch.device("cpu"))
    save_weights(States(run.folder).path(0), first)
    run.save_data(settings, data, torch.get_num_threads(), Provenance())


class _Site:
    def __init__(self, folder: SiteFolder, request: Packet) -> None:
        check_name(request.metadata["run"])
        shard = folder.shard
        self.run = Run(folder.path.joinpath(shard["run"] if shard else request.metadata["run"]))
        if request.metadata["ask"] == "hello" and not self.run.manifest_file.exists():
            if request.metadata["started"]:
                raise Damaged(
                    f"{self.run.folder} is gone, and with it this site's private state.", path=self.run.folder
                )
            _join_run(self.run, folder, request)
        self.settings = self.run.settings()
        self.strategy, self.device = open_strategy(self.run, self.settings), choose_device(self.settings)
        hosted = shard_clients(self.strategy.n_clients, shard["index"], shard["count"]) if shard else None
        self.engine = LocalEngine(self.strategy, self.settings, hosted)
        self.states = States(folder.path if shard else self.run.folder)

    def hello(self, request: Packet) -> Packet:
        strategy, trainable = self.strategy, self.strategy.trainable.tolist()
        return Packet({"clients": strategy.n_clients, "trainable": trainable, "targets": strategy.n_targets})

    def _restored(self, request: Packet) -> Broadcast:
        """Restore the clients' state of the server's current round, and return the broadcast."""
        path = self.states.as_of(request.metadata["at"]) or self.states.path(0)
        with reading(path):
            self.engine.restore(safetensors.torch.load_file(path))
        return Broadcast(request.metadata["round"], as_tensors(request.arrays, self.device))

    def train(self, request: Packet) -> Packet:
        broadcast = self._restored(request)
        self.states.keep_only(request.metadata["at"], request.metadata["keep"])
        uploads: list[Upload] = list(self.engine.train(broadcast, np.array(request.metadata["clients"], np.int64)))
        save_weights(self.states.path(broadcast.round), self.engine.snapshot())
        parts: dict[str, Any] = {"updates/": [u.updates for u in uploads], "metadata/": [u.metadata for u in uploads]}
        parts[""] = [{"clients": upload.clients, "loss": upload.loss} for upload in uploads]
        return Packet({}, {k: v for prefix, part in parts.items() for k, v in as_arrays(join(part), prefix).items()})

    def report(self, request: Packet) -> Packet:
        broadcast, part = self._restored(request), Split(request.metadata["part"])
        reports = self.engine.report(broadcast, part)
        if part == Split.TEST and request.metadata["at"] == request.metadata["keep"]:
            self._finish(broadcast, request.metadata["at"], self.strategy.score(reports))
        return Packet({}, as_arrays(self.strategy.outgoing(reports).values) if reports else {})

    def _finish(self, broadcast: Broadcast, round_: int, scores: dict[str, float]) -> None:
        """Make the site's folder an ordinary run, which can predict for its own clients."""
        federation = Federation(self.strategy, self.engine, self.settings)
        federation.server = federation.server | broadcast.tensors
        self.run.save_records(self.settings)  # It may have been finished before.
        save_weights(self.run.best_file, federation.snapshot())
        result = {"model": self.settings["model"], "dataset": self.settings["dataset"]}
        self.run.save_result(result | {"best_step": round_, "test": scores, "history": []})


def respond(folder: SiteFolder, request: Packet) -> Packet:
    site = _Site(folder, request)
    with machine.kernels_of(site.settings):
        return {"hello": site.hello, "train": site.train, "report": site.report}[request.metadata["ask"]](request)

"""The engine whose clients are on Flower's nodes. Their private state never passes through it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from recbole_ext.data.dataset import Part
from recbole_ext.federated.flower.exchange import Exchange, Packet, as_arrays
from recbole_ext.federated.flower.site import as_tensors
from recbole_ext.federated.flower.site_folder import States
from recbole_ext.federated.messages import BY_CLIENT, Broadcast, Report, Tensors, Upload, join
from recbole_ext.runs.checkpoint import save_weights

_AT = "round at the sites"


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
                updates, extra = (as_tensors(reply.section(part), self._device) for part in ("updates/", "facts/"))
                who, loss = (torch.tensor(reply.arrays[key], device=self._device) for key in ("clients", "loss"))
                yield Upload(who + self._sites[name].shift, updates, loss, extra)
        self._at = broadcast.round

    def report(self, broadcast: Broadcast, part: Part) -> list[Report]:
        metadata = {name: {"ask": "report", "part": int(part)} for name in self._sites}
        replies, reports = dict(self._ask(broadcast, metadata, self.patient or part == Part.TEST)), []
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

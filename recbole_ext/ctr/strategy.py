"""The strategy of MRFF and its baselines. Client c is the user with index c + 1."""

from typing import Any

import numpy as np
import torch

from recbole_ext import registry
from recbole_ext.arrays import ranges
from recbole_ext.ctr.averaging import GROUPS, MEMBERSHIP, GroupAveraging, update_limit
from recbole_ext.ctr.base import ClickModel
from recbole_ext.ctr.cases import PREDICTIONS, click_rates, log_losses, platt_scaling, recalibrated
from recbole_ext.ctr.data import ClickBatches
from recbole_ext.ctr.layers import ClientWeights, KeyedDropout
from recbole_ext.ctr.scores import click_metrics, intervals, joined_cases, tally, tally_metrics
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.ctr.training import SHARES, LocalTraining
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.view import model_arguments
from recbole_ext.display import csv_text
from recbole_ext.errors import NoData
from recbole_ext.federated.messages import Broadcast, Report, Tensors, Totals, Upload
from recbole_ext.federated.privacy import clipped, expected_uploads, guarantee, with_laplace_noise
from recbole_ext.federated.strategy import MOMENTS, Reports, Strategy, client_keys
from recbole_ext.files import write_atomically
from recbole_ext.ops.layout import to_device
from recbole_ext.runs.folder import Run

_CASES_AT_ONCE = 256
_NOT_COVERED = ["the vocabularies of features, and any filter or split that reads all users' events"]


class ClickStrategy(Strategy):
    """Every user is a client. The server averages the public and group weights."""

    model: ClickModel
    data: Dataset

    def __init__(self, settings: ClickSettings, data: Dataset, device: torch.device) -> None:
        model: ClickModel = registry.find(settings["model"]).load()(*model_arguments(settings, data, device)).to(device)
        self.model, self.data, self.settings, self.device = model, data, settings, device
        self.batches = ClickBatches(data, settings["MAX_ITEM_LIST_LENGTH"], device)
        self.n_clients = data.n_users - 1
        self._local, self.averaging = LocalTraining(model, settings), GroupAveraging(model.sequence_users, settings)
        # By part: its cases, and where each user's start among them.
        self._cases = {part: (cases := data.targets(part), np.searchsorted(cases, data.offsets)) for part in Split}
        targets, starts = self._cases[Split.TRAIN]
        if data.n_users > 1 and not len(targets):  # The server of real sites has no users.
            raise NoData(f"{settings['dataset']} has nothing to train on: no user has two training events.")
        self.last_target = targets[starts[1:] - 1]
        users = np.flatnonzero(np.diff(starts))
        lengths = self.batches.lengths(self.last_target[users])
        self.trainable, self.n_targets = users[np.argsort(lengths, kind="stable")], int(lengths.sum())

    def _initial(self, private: bool) -> Tensors:
        weights, owners = self.model.named_parameters(), self.model.sequence_users
        return {name: x.detach().clone() for name, x in weights if (owners[name] == "private") == private}

    def initial_private(self) -> Tensors:
        groups = torch.full((self.settings["n_layers"],), -1, device=self.device)
        return self._initial(private=True) | ({MEMBERSHIP: groups} if self.model.n_groups else {})

    def initial_server(self) -> Tensors:
        layers = self.settings["n_layers"] if self.model.n_groups else 0
        shares = torch.zeros(layers, self.model.n_groups, device=self.device)
        weights = self._initial(private=False)
        moments = {MOMENTS + n: x.new_zeros(2, *x.shape) for n, x in weights.items() if n in self._local.by_server_adam}
        return weights | moments | {SHARES: shares}

    def next_server(
        self, server: Tensors, totals: Totals, round_: int, validate: Any
    ) -> tuple[Tensors, dict[str, Any]]:
        return self.averaging.applied(server, totals, expected_uploads(self.settings, len(self.trainable)), round_)

    def upload(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors) -> tuple[Upload, Tensors]:
        """Each client trains on its latest training events. Returns their upload, and their new private state."""
        settings, batch = self.settings, self.batches.before(self.last_target[clients])
        drop = KeyedDropout(client_keys(settings["seed"], broadcast.round, clients), settings["dropout_prob"])
        weights = {name: value for name, value in private.items() if name != MEMBERSHIP}
        steps, losses, groups = self._local.run(broadcast.tensors, weights, batch, drop)
        trained = {name: value + steps.pop(name, 0) for name, value in weights.items()}
        updates = clipped(with_laplace_noise(steps, settings["laplace_noise"]), update_limit(settings))
        upload = Upload(
            to_device(clients, self.device), updates, losses, {GROUPS: groups} if self.model.n_groups else {}
        )
        return upload, trained | ({MEMBERSHIP: groups} if self.model.n_groups else {})

    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, totals: Totals) -> Tensors:
        upload, trained = self.upload(broadcast, clients, private)
        self.averaging.add(totals.admit(upload), totals)
        if self.model.n_groups:
            self.averaging.count_switches(private[MEMBERSHIP], trained[MEMBERSHIP], totals)
        return trained

    @torch.no_grad()
    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report:
        """Each case's probability and label, with dropout off and the group chosen afresh."""
        cases, starts = self._cases[part]
        counts = np.diff(starts)[clients]
        cases, rows = cases[ranges(starts[clients], counts)], np.repeat(np.arange(len(clients)), counts)
        probabilities = [torch.empty(0)]
        for start in range(0, len(cases), _CASES_AT_ONCE):
            span = slice(start, start + _CASES_AT_ONCE)
            weights = ClientWeights(broadcast.tensors, {name: value[rows[span]] for name, value in private.items()})
            probabilities.append(self.model.last_logits(weights, self.batches.before(cases[span]))[:, 0].cpu())
        assert self.data.clicks is not None
        places, labels = ranges(np.zeros_like(counts), counts), self.data.clicks[cases]
        about = {"user": clients[rows] + 1, "case": places, "label": labels}
        probability = torch.cat(probabilities).double().sigmoid()
        return Report({"probability": probability} | {name: torch.from_numpy(value) for name, value in about.items()})

    def tally(self, reports: list[Report]) -> Tensors:
        cases = joined_cases(reports)
        return tally(cases["probability"], cases["label"])

    def score_tally(self, tally: Tensors) -> dict[str, float]:
        return tally_metrics(tally, self.settings["metric_decimal_place"])

    def _protocol(self, split: str) -> dict[str, Any]:
        protocol = {"split": split, "mode": "labeled", "past_labels": self.settings["past_labels"]}
        return protocol | ({"threshold": self.settings["threshold"]} if self.settings["threshold"] else {})

    def describe_tally(self, tally: Tensors, part: Split) -> dict[str, Any]:
        return {"protocol": self._protocol("at each site"), part.name.lower(): self.score_tally(tally)}

    def score(self, reports: list[Report]) -> dict[str, float]:
        cases = joined_cases(reports)
        return click_metrics(cases["probability"], cases["label"], cases["user"], self.settings["metric_decimal_place"])

    def describe(self, reports: list[Report], part: Split) -> dict[str, Any]:
        """With the scores of each user's click rate, and intervals over users."""
        settings, name, cases = self.settings, part.name.lower(), joined_cases(reports)
        truth, rates = (cases["label"], cases["user"]), click_rates(self.data)[cases["user"]]
        return {
            "protocol": self._protocol(self.data.split),
            name: self.score(reports),
            f"{name}_click_rate": click_metrics(rates, *truth, settings["metric_decimal_place"]),
            f"{name}_intervals": intervals(cases["probability"], rates, *truth, settings["eval_seed"]),
        }

    def further_scores(self, test: list[Report], reports: Reports) -> dict[str, Any]:
        """The test LogLoss after Platt scaling on the validation cases."""
        fitted_on, cases = joined_cases(reports(Split.VALID)), joined_cases(test)
        if len(set(fitted_on["label"])) < 2 or not len(cases["label"]):
            return {}
        slope, intercept = platt_scaling(fitted_on["probability"], fitted_on["label"])
        loss = log_losses(recalibrated(cases["probability"], slope, intercept), cases["label"]).mean()
        found = {"logloss": round(float(loss), self.settings["metric_decimal_place"])}
        return {"test_recalibrated": found | {"slope": slope, "intercept": intercept}}

    def details(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        about = {"federation": self.settings["federation"], "features": self.data.feature_names}
        privacy = guarantee(self.settings, history, "user", _NOT_COVERED)
        return about | {"targets_per_round": self.n_targets, "privacy": privacy}

    def save_cases(self, reports: list[Report], run: Run) -> None:
        data, cases = self.data, joined_cases(reports)
        users = [data.user_tokens[user] for user in cases["user"]]
        items = [data.item_tokens[item] for item in data.items[data.targets(Split.TEST)]]
        rows = zip(users, items, cases["label"].tolist(), cases["probability"].tolist(), strict=True)
        write_atomically(run.folder / PREDICTIONS, csv_text([("user", "item", "label", "probability"), *rows]))


class CentralClicks(ClickStrategy):
    """The control with no federation: one client holds all the data, and a round is an epoch of Adam."""

    def __init__(self, settings: ClickSettings, data: Dataset, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self._users, self.n_clients, self.trainable = self.trainable, 1, np.zeros(1, np.int64)

    def upload(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors) -> tuple[Upload, Tensors]:
        settings = self.settings
        weights = {name: broadcast.tensors[name].clone().requires_grad_() for name in self.model.sequence_users}
        optimizer = torch.optim.Adam(weights.values(), settings["central_learning_rate"])
        users, total = np.random.default_rng([settings["seed"], broadcast.round]).permutation(self._users), 0.0
        for some in np.array_split(users, -(-len(users) // settings["clients_at_once"])):
            drop = KeyedDropout(client_keys(settings["seed"], broadcast.round, some), settings["dropout_prob"])
            batch = self.batches.before(self.last_target[some])
            losses, _ = self.model.click_losses(ClientWeights(weights), batch, drop)
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            total += losses.sum().item()
        updates = {name: (value.detach() - broadcast.tensors[name])[None] for name, value in weights.items()}
        loss = torch.tensor([total / len(users)], device=self.device)
        return Upload(torch.as_tensor(clients, device=self.device), updates, loss), private

    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report:
        return super().report(broadcast, np.arange(self.data.n_users - 1), private, part)

"""The strategy of MRFF and its baselines, and its scores. Client c is the user with index c + 1."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats
import torch
from recbole.evaluator import Evaluator
from recbole.evaluator.collector import DataStruct

from recbole_ext import registry
from recbole_ext.arrays import ranges
from recbole_ext.ctr.data import PRIOR_EVENTS, ClickBatches
from recbole_ext.ctr.layers import ClientWeights, KeyedDropout
from recbole_ext.ctr.mrff import MRFF
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.ctr.task import PREDICTIONS, log_losses, platt_scaling, recalibrated
from recbole_ext.ctr.training import (
    MEMBERSHIP,
    MOMENTS,
    SERVER_ONLY,
    SHARES,
    GroupAveraging,
    LocalTraining,
    update_limit,
)
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.view import model_arguments
from recbole_ext.display import csv_text
from recbole_ext.errors import NoData, NotFinite
from recbole_ext.federated.privacy import clipped, expected_uploads, guarantee, with_laplace_noise
from recbole_ext.federated.strategy import Broadcast, Report, Tensors, Upload, client_keys, join
from recbole_ext.files import write_atomically
from recbole_ext.ops.layout import to_device
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run

_RESAMPLES = 500
_CASES_AT_ONCE = 256
_NOT_COVERED = ["the vocabularies of features, and any filter or split that reads all users' events"]


def _pooled(probabilities: np.ndarray, labels: np.ndarray, places: int = 15) -> dict[str, float]:
    """AUC is left out where all labels are the same."""
    inputs = DataStruct()
    inputs.set("rec.score", torch.as_tensor(probabilities, dtype=torch.float64)[:, None])
    inputs.set("data.label", torch.as_tensor(labels, dtype=torch.float64)[:, None])
    names = ["AUC", "LogLoss"] if labels.min() < labels.max() else ["LogLoss"]
    values = Evaluator({"metrics": names, "metric_decimal_place": places}).evaluate(inputs)
    return {name: float(value) for name, value in values.items()}


def _by_user(users: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(users, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(users[order])) + 1)


def click_metrics(probabilities: np.ndarray, labels: np.ndarray, users: np.ndarray, places: int) -> dict[str, float]:
    """`auc` pools all cases. `user_auc` is the mean over the users who have cases of both kinds, if any do."""
    if not len(labels):
        return {}
    metrics, within = _pooled(probabilities, labels, places), []
    for cases in _by_user(users):
        if 0 < (clicks := int(labels[cases].sum())) < len(cases):
            ranks = scipy.stats.rankdata(probabilities[cases])[labels[cases] == 1]
            within.append((ranks.mean() - (clicks + 1) / 2) / (len(cases) - clicks))
    return metrics | ({"user_auc": round(float(np.mean(within)), places)} if within else {})


def click_rates(data: Dataset) -> np.ndarray:
    """(users) each user's click rate in training, smoothed towards everyone's."""
    assert data.clicks is not None
    training = data.parts == Split.TRAIN
    users, clicks = data.event_users()[training], data.clicks[training]
    totals = np.bincount(users, clicks, data.n_users) + PRIOR_EVENTS * clicks.mean()
    return totals / (np.bincount(users, minlength=data.n_users) + PRIOR_EVENTS)


def intervals(
    model: np.ndarray, peer: np.ndarray, labels: np.ndarray, users: np.ndarray, seed: int
) -> dict[str, list[float]]:
    """95% intervals from resampling users, for the model's scores and for their paired differences from the peer's."""
    generator, groups = np.random.default_rng(seed), _by_user(users)
    samples: dict[str, list[float]] = {}
    for _ in range(_RESAMPLES if len(labels) else 0):
        cases = np.concatenate([groups[user] for user in generator.integers(len(groups), size=len(groups))])
        ours, theirs = _pooled(model[cases], labels[cases]), _pooled(peer[cases], labels[cases])
        for name, value in ours.items():
            samples.setdefault(name, []).append(value)
            samples.setdefault(f"{name}_minus_click_rate", []).append(value - theirs[name])
    return {name: np.quantile(samples[name], [0.025, 0.975]).round(4).tolist() for name in sorted(samples)}


def joined_cases(reports: list[Report]) -> dict[str, np.ndarray]:
    """The cases of all reports, in the order of the data."""
    values = {name: value.numpy() for name, value in join([report.values for report in reports]).items()}
    if "user" not in values:  # They came from other sites.
        return values | {"user": np.arange(len(values["label"]))}
    order = np.lexsort((values["case"], values["user"]))
    return {name: value[order] for name, value in values.items()}


class ClickStrategy:
    """Every user is a client. The server averages the public and group weights."""

    reports_last_round = False

    def __init__(self, settings: ClickSettings, data: Dataset, device: torch.device) -> None:
        model: MRFF = registry.find(settings["model"]).load()(*model_arguments(settings, data, device)).to(device)
        self.model, self.data, self.settings, self.device = model, data, settings, device
        self.batches = ClickBatches(data, settings["MAX_ITEM_LIST_LENGTH"], device)
        self.n_clients = data.n_users - 1
        self._local = LocalTraining(model, settings)
        # By part: its cases, and where each user's start among them.
        self._cases = {part: (cases := data.targets(part), np.searchsorted(cases, data.offsets)) for part in Split}
        targets, starts = self._cases[Split.TRAIN]
        if data.n_users > 1 and not len(targets):  # The server of real sites has no users.
            raise NoData(f"{settings['dataset']} has nothing to train on: no user has two training events.")
        self.last_target = targets[starts[1:] - 1]
        users = np.flatnonzero(np.diff(starts))
        lengths = self.batches.lengths(self.last_target[users])
        self.trainable, self.n_targets = users[np.argsort(lengths, kind="stable")], int(lengths.sum())

    def prepare(self, run: Run, progress: Progress) -> None:
        """Nothing comes before the first round."""

    def _initial(self, private: bool) -> Tensors:
        weights, owners = self.model.named_parameters(), self.model.sequence_users
        return {name: x.detach().clone() for name, x in weights if (owners[name] == "private") == private}

    def initial_private(self) -> Tensors:
        return self._initial(private=True)

    def initial_server(self) -> Tensors:
        layers = self.settings["n_layers"] if self.model.n_groups else 0
        shares = torch.zeros(layers, self.model.n_groups, device=self.device)
        weights = self._initial(private=False)
        moments = {MOMENTS + n: x.new_zeros(2, *x.shape) for n, x in weights.items() if n in self._local.by_server_adam}
        membership = torch.full((self.n_clients, layers), -1, device=self.device)
        return weights | moments | {SHARES: shares, MEMBERSHIP: membership}

    def broadcast(self, server: Tensors, round_: int) -> Broadcast:
        return Broadcast(round_, {name: value for name, value in server.items() if not name.startswith(SERVER_ONLY)})

    def aggregation(self, server: Tensors, round_: int) -> GroupAveraging:
        layer_of = {
            name: int(name.split(".")[1]) for name, owner in self.model.sequence_users.items() if owner == "group"
        }
        expected = expected_uploads(self.settings, len(self.trainable))
        return GroupAveraging(server, layer_of, expected, round_, self.settings)

    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors) -> tuple[Upload, Tensors]:
        """Each client trains on its latest training events."""
        settings, batch = self.settings, self.batches.before(self.last_target[clients])
        drop = KeyedDropout(client_keys(settings["seed"], broadcast.round, clients), settings["dropout_prob"])
        steps, losses, groups = self._local.run(broadcast.tensors, private, batch, drop)
        trained = {name: value + steps.pop(name) for name, value in private.items()}
        metadata = {"groups": groups} if self.model.n_groups else {}
        updates = clipped(with_laplace_noise(steps, settings["laplace_noise"]), update_limit(settings))
        return Upload(to_device(clients, self.device), updates, losses, metadata), trained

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

    def outgoing(self, reports: list[Report]) -> Report:
        """Probabilities in ascending order and their labels, with nothing to say whose they are."""
        cases = join([report.values for report in reports])
        return Report({name: cases[name][cases["probability"].argsort()] for name in ("probability", "label")})

    def score(self, reports: list[Report]) -> dict[str, float]:
        cases = joined_cases(reports)
        if np.isnan(cases["probability"]).any():
            raise NotFinite("The model's predictions hold NaN, so they cannot be scored. Try a lower learning_rate.")
        return click_metrics(cases["probability"], cases["label"], cases["user"], self.settings["metric_decimal_place"])

    def describe(self, reports: list[Report], part: Split, clients: list[str] | None = None) -> dict[str, Any]:
        """With the scores of each user's click rate, and intervals over users. Real sites do not reveal their users."""
        settings, name = self.settings, part.name.lower()
        split = "at each site" if clients else self.data.split
        protocol = {"split": split, "mode": "labeled", "past_labels": settings["past_labels"]}
        if settings["threshold"]:
            protocol["threshold"] = settings["threshold"]
        scores: dict[str, Any] = {"protocol": protocol, name: self.score(reports)}
        if not clients:
            cases = joined_cases(reports)
            truth, rates = (cases["label"], cases["user"]), click_rates(self.data)[cases["user"]]
            scores[f"{name}_click_rate"] = click_metrics(rates, *truth, settings["metric_decimal_place"])
            scores[f"{name}_intervals"] = intervals(cases["probability"], rates, *truth, settings["eval_seed"])
        return scores

    def calibrated(self, valid: Callable[[], list[Report]], test: list[Report]) -> dict[str, Any]:
        """The test LogLoss after Platt scaling on the validation cases."""
        fitted_on, cases = joined_cases(valid()), joined_cases(test)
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

    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors) -> tuple[Upload, Tensors]:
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

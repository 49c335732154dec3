"""FedRidge: ridge regression on fixed random convolutions, in one round.

The regression's statistics add up over clients, as in Fed3R (Fanì et al., ICML 2024). So the federated weights equal
the centralised ones, whatever the partition. There are N samples, D features and K classes.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.config.kinds import AUTO, NonNegative, Positive, Size, word_or
from recbole_ext.data.dataset import Split
from recbole_ext.errors import BadArgument
from recbole_ext.federated.messages import Broadcast, Report, Tensors, Totals, stack
from recbole_ext.runs.checkpoint import snapshot
from recbole_ext.sensing.cases import confusion
from recbole_ext.sensing.models.convolutions import RandomKernels
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies import scoring
from recbole_ext.sensing.strategies.base import ClassifierStrategy

# What a site sums: one triangle of Σ f fᵀ, and for each class Σ f (K, D) and the count (K).
_PRODUCTS, _SUMS, _COUNTS = "products", "class sums", "class counts"
# What the server holds beside the network. A personal model needs (D, D) the inverse of the regularised scatter.
_MEAN, _INVERSE, _PERSONAL, _SHARPNESS = "feature mean", "inverse", "personal weight", "sharpness"
_LOG_LOSSES = "log losses"  # In a report: the global model's summed loss with each of the factors on its logits.
# The candidates for `auto`. Without validation the first is taken, and it also wins a tie.
_PENALTIES = 0.01, 0.03, 0.003, 0.1, 0.001, 0.0003, 0.3, 1.0
_PERSONAL_WEIGHTS = 8.0, 2.0, 32.0, 128.0, 0.0
_FACTORS = 8.0, 4.0, 6.0, 11.0, 16.0, 23.0
_ROWS_AT_ONCE, _CACHED_BYTES = 4096, 2**30


class FedRidgeSettings(SensingSettings):
    """properties/model/FedRidge.yaml describes each of these."""

    ridge_kernels: Annotated[Size, Field(le=4096)]
    ridge_penalty: Annotated[Any, word_or(Positive, "a positive number", AUTO)]
    personal_weight: Annotated[Any, word_or(NonNegative, "a number of at least 0", AUTO)]


def _triangle(width: int, device: torch.device) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device=device).triu_()


def personal_head(server: Tensors, parts: Iterator[tuple[Tensor, Tensor]]) -> Tensors:
    """The head if a client's samples counted again, with the personal weight. `parts` has their features and labels.

    Woodbury's identity turns the server's solution into this one, for one part after another. The means stay.
    """
    weight, bias, inverse, waiting = server["head.weight"], server["head.bias"], server[_INVERSE], None
    for features, y in parts if server[_PERSONAL] else ():
        inverse = inverse - waiting[0].T @ waiting[1] if waiting else inverse
        centred = features - server[_MEAN]
        reach = centred @ inverse  # (N, D)
        system = (reach @ centred.T).double() + torch.eye(len(y), device=y.device) / server[_PERSONAL]
        gain = torch.linalg.solve(system, reach.double()).float()
        change = (server[_SHARPNESS] * F.one_hot(y, len(bias)) - F.linear(features, weight, bias)).T @ gain
        weight, bias, waiting = weight + change, bias - change @ server[_MEAN], (reach, gain)
    return {"head.weight": weight, "head.bias": bias}


class FedRidge(ClassifierStrategy):
    """A client has no private state: its model follows from the server's state and its own training samples."""

    Settings = FedRidgeSettings
    settings: FedRidgeSettings
    model: RandomKernels

    def build_network(self) -> RandomKernels:
        self._cache: dict[bytes, Tensor] = {}
        return RandomKernels(self.settings["ridge_kernels"], self.data)

    def initial_private(self) -> Tensors:
        return {}

    def initial_server(self) -> Tensors:
        """The kernels are in it, because every real site has a seed of its own."""
        width, zeros = self.model.width, self.model.kernels.new_zeros
        more = {_MEAN: zeros(width), _INVERSE: zeros(0, 0), _PERSONAL: zeros(()), _SHARPNESS: zeros(()) + 1}
        return {name: value.clone() for name, value in self.weights.items()} | more

    def _parts(self, server: Tensors, client: int, part: Split) -> Iterator[tuple[Tensor, Tensor]]:
        """A client's features and labels. Those of a part are kept if they are not too many."""
        if not torch.equal(server["kernels"], self.model.kernels):
            self._cache.clear()
            self.load(server)
        rows, fits = (
            self.data.rows(part, client),
            (self.data.parts == part).sum() * self.model.width * 4 <= _CACHED_BYTES,
        )
        for some in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)) if len(rows) else ():
            if (features := self._cache.get(some.tobytes())) is None:
                features = self.features(scoring.inputs(self.model, self.data, some))
                self._cache |= {some.tobytes(): features} if fits else {}
            yield features, torch.from_numpy(self.data.y[some]).to(self.device)

    def train(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, totals: Totals) -> Tensors:
        """The sums are in float64, so that the partition changes them by no more than its rounding."""
        width, classes = self.model.width, len(self.data.classes)
        products = torch.zeros(width, width, dtype=torch.float64, device=self.device)
        for client in clients:
            for features, y in self._parts(broadcast.tensors, client, Split.TRAIN):
                exact, targets = features.double(), F.one_hot(y, classes).double()
                products.addmm_(exact.T, exact)
                totals.add({_SUMS: targets.T @ exact, _COUNTS: targets.sum(0)})
        totals.add({_PRODUCTS: products[_triangle(width, self.device)]})
        size = sum(totals.sums[name].nbytes for name in (_PRODUCTS, _SUMS, _COUNTS))
        totals.count(len(clients), len(clients), None, len(clients) * size)
        return private

    def next_server(
        self, server: Tensors, totals: Totals, round_: int, validate: Callable[[Tensors], Tensors] | None
    ) -> tuple[Tensors, dict[str, Any]]:
        """Validation chooses the penalty, then the logits' factor, and then the personal weight."""
        if _COUNTS not in totals.sums:
            return server, {}
        counts, sums, upper = totals.sums[_COUNTS], totals.sums[_SUMS], _triangle(self.model.width, self.device)
        count, mean = counts.sum(), sums.sum(0) / counts.sum()
        scatter = sums.new_zeros(upper.shape).masked_scatter_(upper, totals.sums[_PRODUCTS])
        scatter += scatter.triu(1).T - count * mean.outer(mean)
        variances = (scatter.diagonal() / count).clamp(min=1e-8)  # A penalty in proportion to these standardises.
        targets = (sums - counts.outer(mean)).T

        def factorised(penalty: float) -> Tensor:
            return torch.linalg.cholesky(scatter + torch.diag(penalty * count * variances))

        def solved(penalty: float) -> Tensors:
            weight = torch.cholesky_solve(targets, factorised(penalty)).T.contiguous()
            return server | {"head.weight": weight.float(), "head.bias": (counts / count - weight @ mean).float()}

        def best(given: Any, candidates: tuple[float, ...], state: Callable[[float], Tensors], score: str) -> float:
            if given != AUTO or not validate:
                return candidates[0] if given == AUTO else given
            return max(candidates, key=lambda value: self.score_tally(validate(state(value))).get(score, 0))

        penalty = best(self.settings["ridge_penalty"], _PENALTIES, solved, "global")
        chosen = solved(penalty)
        factor = _FACTORS[int(validate(chosen)[_LOG_LOSSES].argmin()) if validate else 0]
        chosen |= {name: factor * chosen[name] for name in ("head.weight", "head.bias", _SHARPNESS)}
        chosen |= {_MEAN: mean.float(), _INVERSE: torch.cholesky_inverse(factorised(penalty)).float().contiguous()}

        def weighted(weight: float) -> Tensors:
            return chosen | {_PERSONAL: server[_PERSONAL] + weight}

        weight = best(self.settings["personal_weight"], _PERSONAL_WEIGHTS, weighted, "personalization")
        return weighted(weight), {"ridge_penalty": penalty, "personal_weight": weight}

    def weights_of(self, client: int, server: Tensors, private: Tensors) -> Tensors:
        server = {name: value.to(self.device) for name, value in server.items()}
        return server | personal_head(server, self._parts(server, client, Split.TRAIN))

    def fit_new_client(
        self, server: Tensors, round_: int, x: Tensor, y: Tensor, epochs: int | None, rate: float | None
    ) -> tuple[Tensors, dict[str, Any]]:
        """The client's samples are not yet among the server's, so they count once more than another client's."""
        if epochs or rate:
            raise BadArgument("FedRidge solves in one step, so it takes neither --epochs nor --learning-rate.")
        self.load(server)
        parts = zip(map(self.features, x.split(_ROWS_AT_ONCE)), y.split(_ROWS_AT_ONCE), strict=True)
        self.load(personal_head(server | {_PERSONAL: server[_PERSONAL] + 1}, parts))
        return snapshot(self.model), {"epochs": None, "learning_rate": None}

    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report:
        """The models differ only in their heads, so a sample's features serve them all."""
        server, data, classes = broadcast.tensors, self.data, len(self.data.classes)
        heads = [*(self.weights_of(client, server, {}) for client in clients), server]
        weight, bias = (torch.cat([head[name] for head in heads]) for name in ("head.weight", "head.bias"))
        predictions = np.zeros((len(data.y), len(heads)), np.int16)  # The last is the global model's.
        losses, factors = torch.zeros(self.n_clients, len(_FACTORS)), weight.new_tensor(_FACTORS)[:, None]
        for client in range(self.n_clients):
            found = []
            for features, y in self._parts(server, client, part):
                logits = F.linear(features, weight, bias).unflatten(1, (-1, classes))
                found.append(scoring.best_classes(logits))
                losses[client] -= (logits[:, -1:] * factors).log_softmax(2)[torch.arange(len(y)), :, y].sum(0).cpu()
            predictions[data.rows(part, client)] = np.concatenate(found) if found else 0
        each = []
        for place, client in enumerate(clients):
            scored = zip((place, -1), scoring.scored_rows(data, client, part), strict=True)
            matrices = {
                name: torch.from_numpy(confusion(data.y[rows], predictions[rows, head], classes))
                for head, by_score in scored
                for name, rows in by_score.items()
            }
            each.append(matrices | {"client": torch.tensor(client), _LOG_LOSSES: losses[client]})
        return Report(stack(each))

    def tally(self, reports: list[Report]) -> Tensors:
        losses = torch.cat([report.values[_LOG_LOSSES] for report in reports])
        return super().tally(reports) | {_LOG_LOSSES: losses.double().sum(0)}

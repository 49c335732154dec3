"""Trains a next-item model, and scores it under every standard protocol."""

from typing import Any

import torch

from recbole_ext import distributed
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.display import csv_text
from recbole_ext.files import write_atomically
from recbole_ext.next_item.evaluation.evaluate import Outcome, cross_domain_attention, evaluate
from recbole_ext.next_item.evaluation.metrics import by_item_count
from recbole_ext.next_item.evaluation.protocols import Protocol, table_protocols
from recbole_ext.next_item.models.checks import check_users_class
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.ops.scan import scan_name
from recbole_ext.progress import Progress
from recbole_ext.runs import memory
from recbole_ext.runs.checkpoint import State, save_weights
from recbole_ext.runs.folder import Run

_COPIES = {"adam": 4, "adamw": 4, "adagrad": 3, "rmsprop": 3, "sgd": 2}  # A weight, its gradient, and its moments.


def _ranks_csv(data: Dataset, outcomes: list[Outcome]) -> str:
    """One row per test case, with its rank under each protocol."""
    cases = data.targets(Part.TEST)
    columns = {
        "user": [data.user_tokens[user] for user in data.owners[data.sequence_of(cases)]],
        "item": [data.item_tokens[item] for item in data.items[cases]],
        "history_length": (cases - data.first_of(cases)).tolist(),
    }
    if data.domains is not None:
        columns["domain"] = [data.domain_tokens[domain] for domain in data.domains[cases]]
    columns |= {outcome.protocol.name: outcome.ranking.ranks.tolist() for outcome in outcomes}
    return csv_text([list(columns), *zip(*columns.values(), strict=True)])


class NextItemJob:
    """The `tasks.Job` of the next-item task."""

    def __init__(
        self, run: Run, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress
    ) -> None:
        copies = _COPIES[settings["learner"]]
        memory.check_weights(lambda chosen, where: build_model(chosen, data, where), copies, settings, device)
        check_users_class(settings, data, device, progress)
        self._run, self._trainer = run, Trainer(settings, data, device, progress)
        self.schedule = self._trainer.schedule
        if samples := self._trainer.model.softmax_samples:
            progress.note(f"Training uses a sampled softmax of about {samples:,} items. Ranking is not affected.")

    def fit(self) -> State:
        return self._trainer.fit(self._run.last_file, self._run.best_file)

    def _refit(self, epochs: int) -> None:
        first = self._trainer
        first.progress.note(f"Training again on all events, for {epochs} epochs.")
        settings = first.settings | {"epochs": epochs}
        again = Trainer(settings, first.data.all_for_training(), first.device, first.progress)
        weights = again.fit(self._run.refit_last_file).best_weights
        distributed.on_rank_zero(lambda: save_weights(self._run.refit_file, weights))

    def scores(self, state: State) -> dict[str, Any]:
        trainer = self._trainer
        model, settings, data, device = trainer.model, trainer.settings, trainer.data, trainer.device
        outcomes = evaluate(model, data, Part.TEST, table_protocols(settings), settings, device, trainer.progress)
        [valid] = evaluate(model, data, Part.VALID, [Protocol.of(settings, "valid")], settings, device)
        distributed.on_rank_zero(lambda: write_atomically(self._run.ranks_file, _ranks_csv(data, outcomes)))
        if settings["refit"]:
            self._refit(state.best_epoch)
        attention = cross_domain_attention(model, data, settings, device)
        reports = [outcome.report(data, settings) for outcome in outcomes]
        return {
            **valid.report(data, settings) | reports[0],
            "valid_protocol": valid.protocol.describe(data, settings),
            "protocols": reports,
            "valid_by_item_count": by_item_count(valid.ranking, data, Part.VALID, settings),
            "test_by_item_count": by_item_count(outcomes[0].ranking, data, Part.TEST, settings),
            **({"text": data.text_report} if data.text_report else {}),
            **({} if attention is None else {"cross_domain_attention": attention}),
            "softmax_samples": model.softmax_samples,
            "refit": settings["refit"],
            "train_mode": "one_pass" if trainer.one_pass else "prefix",
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "precision": settings["precision"],
            "ranks": distributed.size(),
            "scan": scan_name(device),
        }

"""result.json and ranks.csv."""

from typing import Any

import torch

from recbole_ext import distributed, machine
from recbole_ext.config.settings import Settings
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.display import csv_text
from recbole_ext.next_item.evaluation.attention import cross_domain_attention
from recbole_ext.next_item.evaluation.evaluate import Outcome
from recbole_ext.next_item.evaluation.groups import by_item_count
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.ops.scan import scan_name
from recbole_ext.runs.checkpoint import State
from recbole_ext.runs.folder import FORMAT
from recbole_ext.sensing.samples import Samples


def ranks_csv(data: Dataset, outcomes: list[Outcome]) -> str:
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


def common_summary(
    settings: Settings, data: Dataset | Samples, state: State, device: torch.device, scores: dict[str, Any]
) -> dict[str, Any]:
    """What every result has, around the task's own `scores`."""
    return {
        "format": FORMAT,
        **{key: settings[key] for key in ("model", "dataset", "seed")},
        **scores,
        "valid": state.history[state.best_epoch - 1]["valid"],
        "counts": data.counts(),
        "data_fingerprint": data.fingerprint(),
        "best_step": state.best_epoch,
        "device": device.type,
        "threads": torch.get_num_threads(),
        "history": state.history,
        "peak_memory_mb": machine.peak_memory_mb(),
    }


def summary(trainer: Trainer, state: State, valid: Outcome, outcomes: list[Outcome]) -> dict[str, Any]:
    settings, data = trainer.settings, trainer.data
    attention = cross_domain_attention(trainer.model, data, settings, trainer.device)
    reports = [outcome.report(data, settings) for outcome in outcomes]
    scores = {
        **valid.report(data, settings) | reports[0],
        "valid_protocol": valid.protocol.describe(data, settings),
        "protocols": reports,
        "valid_by_item_count": by_item_count(valid.ranking, data, Part.VALID, settings),
        "test_by_item_count": by_item_count(outcomes[0].ranking, data, Part.TEST, settings),
        **({"text": data.text_report} if data.text_report else {}),
        **({} if attention is None else {"cross_domain_attention": attention}),
        "softmax_samples": trainer.model.softmax_samples,
        "refit": settings["refit"],
        "train_mode": "one_pass" if trainer.one_pass else "prefix",
        "parameters": sum(weight.numel() for weight in trainer.model.parameters()),
        "precision": settings["precision"],
        "ranks": distributed.size(),
        "scan": scan_name(trainer.device),
    }
    return common_summary(settings, data, state, trainer.device, scores)

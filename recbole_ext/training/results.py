"""result.json and ranks.csv."""

from typing import Any

import torch

from recbole_ext import machine
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.display import csv_text
from recbole_ext.evaluation.attention import cross_domain_attention
from recbole_ext.evaluation.evaluate import Outcome
from recbole_ext.evaluation.groups import by_item_count
from recbole_ext.ops.scan import scan_name
from recbole_ext.training.checkpoint import State
from recbole_ext.training.loop import Trainer
from recbole_ext.training.run import FORMAT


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


def summary(trainer: Trainer, state: State, valid: Outcome, outcomes: list[Outcome]) -> dict[str, Any]:
    settings = trainer.settings
    attention = cross_domain_attention(trainer.model, trainer.data, settings, trainer.device)
    reports = [outcome.report(trainer.data, settings) for outcome in outcomes]
    return {
        "format": FORMAT,
        "model": settings["model"],
        "dataset": settings["dataset"],
        "seed": settings["seed"],
        **valid.report(trainer.data, settings) | reports[0],
        "valid_protocol": valid.protocol.describe(trainer.data, settings),
        "valid": state.history[state.best_epoch - 1]["valid"],
        "protocols": reports,
        "valid_by_item_count": by_item_count(valid.ranking, trainer.data, Part.VALID, settings),
        "test_by_item_count": by_item_count(outcomes[0].ranking, trainer.data, Part.TEST, settings),
        **({"text": trainer.data.text_report} if trainer.data.text_report else {}),
        **({} if attention is None else {"cross_domain_attention": attention}),
        "softmax_samples": trainer.model.softmax_samples,
        "counts": trainer.data.counts(),
        "data_fingerprint": trainer.data.fingerprint(),
        "best_step": state.best_epoch,
        "refit": settings["refit"],
        "train_mode": "one_pass" if trainer.one_pass else "prefix",
        "parameters": sum(weight.numel() for weight in trainer.model.parameters()),
        "device": trainer.device.type,
        "threads": torch.get_num_threads(),
        "scan": scan_name(trainer.device),
        "history": state.history,
        "peak_memory_mb": machine.peak_memory_mb(),
    }

"""The baseline of every click study: each user's own click rate in training. It needs no run of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.ctr.cases import auc_by_case, click_rates, log_losses, platt_scaling
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.registry import CLICKS, Entry
from recbole_ext.runs.finished import Finished

NAME = "Click rate"


class ClickRate(Finished):
    """A finished run, with the baseline's predictions and scores in place of its own."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.entry = Entry(NAME, "", "", listed_task=CLICKS, counting=True, learns=False)
        self.provenance = replace(self.provenance, source={})
        data = self.run.data(Dataset)
        assert data.clicks is not None
        rates, cases = click_rates(data), data.targets(Split.VALID)
        self._rates = dict(zip(data.user_tokens, rates.tolist(), strict=True))
        predicted, labels = rates[data.event_users()[cases]], data.clicks[cases]
        valid, fit = {"logloss": float(log_losses(predicted, labels).mean())} if len(cases) else {}, {}
        if len(np.unique(labels)) == 2:
            valid["auc"] = float(auc_by_case(predicted, labels).mean())
            fit = {
                "test_recalibrated": dict(zip(("slope", "intercept"), platt_scaling(predicted, labels), strict=True))
            }
        step: dict[str, Any] = {"step": 1, "loss": None, "valid": {}}
        step |= dict.fromkeys(("train_seconds", "bytes_up", "bytes_down"), 0)
        kept = {key: self.result[key] for key in ("dataset", "seed", "counts", "protocol")}
        own = {"model": NAME, "test": self.result["test_click_rate"], "valid": valid, "warnings": []}
        self.result = kept | own | fit | {"best_step": 1, "history": [step]}
        self.settings = {"model": NAME} | {key: self.settings[key] for key in ("dataset", "valid_metric")}

    def table(self, ids: Sequence[str], row_per_case: bool = True) -> Any:
        table = super().table(ids, row_per_case)
        return table.assign(probability=table["user"].map(self._rates))

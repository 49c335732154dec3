"""Scores a click run on the events of a log that are later than its own."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from recbole_ext.ctr.features import load_clicks
from recbole_ext.data import later
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.errors import InputError
from recbole_ext.federated.job import best_federation
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run


def report_on(run: Run, known: Dataset, settings: Any, device: torch.device, progress: Progress) -> dict[str, Any]:
    """A new user has no private model and a new item no features, so `predict` refuses both. They are left out."""
    reading = later.settings_for_later_log(settings, known, progress)
    log = load_clicks(reading | {"item_features": [], "user_features": [], "DOMAIN_FIELD": None}, progress)
    past = replace(known, parts=np.where(known.parts > Part.TRAIN, Part.CONTEXT, known.parts).astype(np.int8))
    whole = later.continued(past, log, settings, progress)
    data = later.only_events(whole, (whole.event_users() < known.n_users) & (whole.items < known.n_items))
    counts = later.later_counts(known, whole) | {"test_cases": len(data.targets(Part.TEST))}
    counts["left_out"] = counts["later_events"] - counts["test_cases"]
    progress.note(later.COUNTS_IN_WORDS.format(**counts))
    if not counts["test_cases"]:
        raise InputError(f"No later event of {settings['dataset']} has both a user and an item that the run knows.")
    if counts["left_out"]:
        progress.warn(f"{counts['left_out']:,} events of new users or items have no prediction, and are not scored.")
    assert data.seconds is not None
    tied = np.append(False, np.diff(data.seconds) == 0)
    tied[data.offsets[:-1]] = False
    data = replace(later.in_terms_of(known, data), split=f"{data.split}, known users and items").with_columns(tied=tied)
    federation = best_federation(run, settings, data, device)
    return federation.strategy.describe(federation.reports(Part.TEST), Part.TEST) | {"counts": counts}

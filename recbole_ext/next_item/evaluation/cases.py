"""Which of the held-out events are scored."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.errors import InputError
from recbole_ext.next_item.settings import NextItemSettings

EVERY_CASE = {"drop_cold_items": False, "drop_cold_users": False, "cases_per_user": "all"}


def with_chosen_cases(data: Dataset, settings: NextItemSettings) -> Dataset:
    """Cold cases go first, so that a user's first or last case is the first or last of those that are left."""
    data, skipped = data.with_columns(skipped=None), np.zeros(len(data.items), bool)
    for part in (Part.VALID, Part.TEST):
        cases = kept = data.targets(part)
        if settings["drop_cold_items"] or settings["drop_cold_users"]:
            items, users = data.cold(cases)
            kept = cases[~(items & settings["drop_cold_items"] | users & settings["drop_cold_users"])]
        if len(cases) and not len(kept):
            raise InputError(
                f"Every {part.name.lower()} case is cold, so drop_cold_items and drop_cold_users leave none."
            )
        if settings["cases_per_user"] != "all":
            kept = kept[:: 1 if settings["cases_per_user"] == "first" else -1]
            kept = kept[np.unique(data.owners[data.sequence_of(kept)], return_index=True)[1]]
        skipped[cases], skipped[kept] = True, False
    return data.with_columns(skipped=skipped) if skipped.any() else data


def cold_notes(counts: dict[str, Any]) -> Iterator[str]:
    """Leave-one-out has a few cold cases in most logs, so under 1% are not mentioned."""
    for key, whose, setting in (
        ("cold_test_cases", "target", "drop_cold_items"),
        ("cold_user_test_cases", "user", "drop_cold_users"),
    ):
        if (share := counts.get(key, 0) / max(1, counts["test_cases"])) >= 0.01:
            found = f"In {share:.1%} of the test cases, the {whose} has no training event."
            yield f"{found} --set {setting}=true leaves those out."

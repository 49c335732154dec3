"""Which of the held-out events are scored, and what a target is ranked against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recbole_ext import mapped
from recbole_ext.config.kinds import AUTO, Mark
from recbole_ext.data.dataset import MANY_REPEATS, Dataset, Split
from recbole_ext.errors import NoData
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.tasks import schema_of

EVERY_CASE: dict[str, Any] = {"drop_cold_items": False, "drop_cold_users": False, "cases_per_user": "all"}
EVERY_CASE |= {"valid_cases": None, "test_cases": None}
# For `auto`: the setting, the part in words, the sample's size, and the most scores that all cases may need.
_SAMPLES = {
    Split.VALID: ("valid_cases", "validation", 20_000, 2 * 10**10),
    Split.TEST: ("test_cases", "test", 100_000, 3 * 10**11),
}
_MOST_SERVED_SCORES = 2 * 10**10  # A blend is slower than a network, and no published score needs every case.
_MOST_CASES, _MOST_SHUFFLED = 2 * 10**6, 2**22


def sample_of_cases(data: Dataset, targets: np.ndarray, most: int, seed: int) -> np.ndarray:
    """The targets of at most this many cases, which are drawn at random."""
    if (count := data.count_cases(targets)) <= most:
        return targets
    generator, baskets = np.random.default_rng(seed), mapped.each(data.basket_of, targets)
    chosen = mapped.full(count, False, bool)
    chosen[generator.choice(count, most, False) if count > _MOST_SHUFFLED else generator.permutation(count)[:most]] = (
        True
    )
    cases = mapped.running_sums(mapped.prepended(False, mapped.each(np.not_equal, baskets[1:], baskets[:-1])))
    return mapped.compress(targets, mapped.take(chosen, cases))


def _outermost(data: Dataset, targets: np.ndarray, first: bool) -> np.ndarray:
    """Those of each user's first or last case."""
    users = data.users_of(targets)
    changes = mapped.where(np.not_equal, users[1:], users[:-1])
    ends = (0, mapped.each(lambda rows: rows + 1, changes)) if first else (len(users) - 1, changes)
    chosen = mapped.full(int(data.basket_of(data.offsets[-1])), False, bool)
    for (rows,) in mapped.blocks(mapped.prepended(*ends)) if len(targets) else ():
        chosen[data.basket_of(targets[rows])] = True
    return mapped.each(lambda own: own[chosen[data.basket_of(own)]], targets)


def _sampled(data: Dataset, targets: np.ndarray, part: Split, settings: Any) -> tuple[Dataset, np.ndarray]:
    """Under `auto`, a sample is taken only where ranking all cases would take hours."""
    key, words, size, most_scores = _SAMPLES[part]
    most_scores = most_scores if settings["benchmark"] else min(most_scores, _MOST_SERVED_SCORES)
    if (most := settings[key]) == AUTO:
        if (count := data.count_cases(targets)) <= max(size, min(_MOST_CASES, most_scores // data.n_items)):
            return data, targets
        reason = f"A fixed sample of {size:,} of the {count:,} {words} cases is scored ({key})."
        data, most = data.with_choice(key, size, reason), size
    return data, sample_of_cases(data, targets, most, settings["control_seed"]) if most else targets


def with_chosen_cases(data: Dataset, settings: NextItemSettings) -> Dataset:
    """Cold cases go first, so that a user's first or last case is the first or last of those that are left."""
    choices = {key: choice for key, choice in data.choices.items() if key not in EVERY_CASE}
    data, skipped = replace(data, choices=choices).with_columns(skipped=None), mapped.full(len(data.items), False, bool)
    for part in (Split.VALID, Split.TEST):
        cases = data.targets(part)
        kept = cases if data.leaked is None else cases[~data.leaked[cases]]
        if settings["drop_cold_items"] or settings["drop_cold_users"]:
            items, users = data.cold(kept)
            items &= settings["drop_cold_items"]
            users &= settings["drop_cold_users"]
            kept = mapped.compress(kept, mapped.each(lambda item, user: ~(item | user), items, users))
            if len(items) and not len(kept):
                raise NoData(
                    f"Every {part.name.lower()} case is cold, so drop_cold_items and drop_cold_users leave none."
                )
        if settings["cases_per_user"] != "all":
            kept = _outermost(data, kept, settings["cases_per_user"] == "first")
        data, kept = _sampled(data, kept, part, settings)
        skipped[cases], skipped[kept] = True, False
    return data.with_columns(skipped=skipped) if skipped.any() else data


def cold_notes(counts: dict[str, Any]) -> Iterator[str]:
    """Leave-one-out has a few cold cases in most logs, so under 1% are not mentioned."""
    for key, total, whose, setting in (
        ("cold_test_cases", counts.get("test_targets", counts["test_cases"]), "target", "drop_cold_items"),
        ("cold_user_test_cases", counts["test_cases"], "user", "drop_cold_users"),
    ):
        if (share := counts.get(key, 0) / max(1, total)) >= 0.01:
            found = f"In {share:.1%} of the test cases, the {whose} has no training event."
            yield f"{found} --set {setting}=true leaves those out."


@dataclass(frozen=True)
class Protocol:
    """The candidates of a ranking: all items or sampled negatives, with or without the user's seen items."""

    mode: str  # full, uniN or popN.
    mask_seen: bool = False
    sampler: str | None = None  # distinct or recbole; None for full ranking.

    @classmethod
    def of(cls, settings: NextItemSettings, phase: str) -> "Protocol":
        """The protocol that the settings ask for in the phase `valid` or `test`."""
        mode = settings["eval_args"]["mode"]["valid" if phase == "valid" else "test"]
        return cls(mode, settings["mask_seen"], None if mode == "full" else settings["sampler"])

    @property
    def negatives(self) -> int:
        return int(self.mode[3:])

    @property
    def masks(self) -> bool:
        """Distinct negatives are unseen, so `mask_seen` changes nothing there."""
        return self.mask_seen and self.sampler != "distinct"

    @property
    def name(self) -> str:
        """As in the columns of ranks.csv."""
        name = f"{self.mode}_recbole" if self.sampler == "recbole" else self.mode
        return f"{name}_masked" if self.masks else name

    def describe(self, data: Dataset, settings: NextItemSettings, part: Split = Split.TEST) -> dict[str, Any]:
        sampled = {"sampler": self.sampler, "eval_seed": settings["eval_seed"]} if self.sampler else {}
        pool: dict[str, Any] = {} if data.domains is None else {"candidates": settings["candidates"]}
        ties: dict[str, Any] = {"tie_order": settings["tie_order"]} if settings["tie_order"] != "file" else {}
        controls = {key: on for key in schema_of(settings["model"]).marked(Mark.CONTROL) if (on := settings.get(key))}
        for key, usual in EVERY_CASE.items():
            value = data.choices.get(key, {}).get("value") if settings.get(key) == AUTO else settings.get(key, usual)
            pool |= {} if value == usual else {key: value}
        if data.allowed is not None:
            pool["allowed_items"] = int(data.allowed[1:].sum())
        if self.masks and data.repeated[data.targets(part)].any():
            pool["repeats"] = "missed"
        if part == Split.VALID:  # Validation scores are of the first model.
            controls.pop("fit_validation", None)
        pool.pop("test_cases" if part == Split.VALID else "valid_cases", None)
        ties = ties if settings["benchmark"] else {"benchmark": False} | ties
        if settings["refresh"] and data.seconds is not None:
            ties["refresh"] = settings["refresh"]
        return {"split": data.split, "mode": self.mode, "mask_seen": self.mask_seen} | sampled | pool | ties | controls


_SAMPLED = [Protocol(mode, sampler=sampler) for sampler in ("distinct", "recbole") for mode in ("uni100", "pop100")]
_STANDARD = (Protocol("full"), Protocol("full", mask_seen=True), *_SAMPLED)


def table_protocols(settings: NextItemSettings) -> list[Protocol]:
    """The test protocol of the settings, then the other standard ones. Sampled negatives are for benchmarks alone."""
    chosen, others = Protocol.of(settings, "test"), _STANDARD if settings["benchmark"] else _STANDARD[:2]
    return [chosen, *(protocol for protocol in others if protocol.name != chosen.name)]


def repeats_advice(share: float) -> str:
    """Which protocol suits a log in which this share of the events are repeats."""
    if share < MANY_REPEATS:
        suits = "Masking seen items (--set mask_seen=true) suits this data"
    else:
        suits = (
            "A masked list misses them all. Keeping seen items (--set mask_seen=false) suits this data, unless you "
            "want to show new items only"
        )
    return f"{share:.1%} of the events are repeats of an item in the user's history. {suits}."

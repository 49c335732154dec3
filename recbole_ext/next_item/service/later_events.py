"""Scores a next-item run on the events of a log that are later than its own.

Each case is ranked as it would have been served: by the model, after the known items of its history; or by recent
popularity, if the model has nothing to go on. A target that the run cannot list is a miss. Under `refresh`, a built-in
model can list a new item once that has events.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from recbole_ext import registry
from recbole_ext.data import append_events
from recbole_ext.data.baskets import with_distinct_targets
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.domains import find_domain, usual_domains
from recbole_ext.data.loading import load_log
from recbole_ext.data.popularity import recent_popularity
from recbole_ext.data.replay import Replay
from recbole_ext.errors import BadSetting, InputError, Mismatch, NoData
from recbole_ext.next_item.evaluation.evaluate import Outcome, compute_metrics, list_length, outcomes_of
from recbole_ext.next_item.evaluation.protocols import Protocol, with_chosen_cases
from recbole_ext.next_item.evaluation.ranking import Asking, Ranking, case_numbers
from recbole_ext.next_item.loading import event_codes, optional_columns, wanted_columns
from recbole_ext.next_item.models.interface import Model, Scorer, build_model
from recbole_ext.next_item.settings import LIST_METRICS, NextItemSettings
from recbole_ext.progress import Progress

_CHANGE_EVENTS = (
    "randomise_times",
    "time_scale",
    "permute_domains",
    "corrupt_domains",
    "holdout_items",
    "unrelated_domain",
)
_KINDS = ("model", "fallback", "unknown_target")
_BY_MODEL, _FALLBACK, _UNKNOWN = range(len(_KINDS))


def _read(known: Dataset, settings: Any, progress: Progress) -> Dataset:
    """The new log, with its event columns in the run's codes. An unknown domain is numbered after the run's."""
    if controls := [key for key in _CHANGE_EVENTS if settings[key]]:
        raise BadSetting(f"{controls[0]} has changed this run's events, so --on cannot continue them with real ones.")
    names, by_load_col = wanted_columns(settings)
    names = [
        name for name in names + optional_columns(settings) if name in known.columns
    ]  # The run has its own item and user columns.
    reading = append_events.settings_for_later_log(settings, known, progress)
    log = load_log(reading, progress, names=names, by_load_col=by_load_col)
    if settings["single_domain"]:
        log = append_events.only_events(log, np.asarray(log.domains) == find_domain(log, settings["single_domain"]))
    return _in_codes_of(known, log, names, settings["dataset"], progress)


def _in_codes_of(known: Dataset, log: Dataset, needed: list[str], log_name: str, progress: Progress) -> Dataset:
    columns = {key: values for key, values in log.columns.items() if key not in log.named("columns")}
    for name in known.named("columns"):
        if name not in log.columns or (name in log.column_tokens) != (name in known.column_tokens):
            if name in needed:
                raise Mismatch(f"The events of {log_name} have no column {name} of the run's type.")
        elif name in known.column_tokens:
            codes = append_events.places_in(known.column_tokens[name], log.column_tokens[name])[log.columns[name]]
            if name in needed and (codes < 0).any():
                progress.warn(f"{(codes < 0).sum():,} events have a new value of {name}, which is read as a blank.")
            columns[name] = codes.clip(0)
        else:
            columns[name] = log.columns[name]
    domains = np.full(len(log.items), len(known.domain_tokens))
    if log.domains is not None:
        domains = append_events.places_in(known.domain_tokens, log.domain_tokens, len(known.domain_tokens))[log.domains]
    return replace(log, columns=columns).with_columns(domains=domains)


def _with_usual_domains(known: Dataset, whole: Dataset, progress: Progress) -> Dataset:
    """Where the run knows an event's item but not its domain, the item's usual domain stands in, as in serving."""
    if whole.domains is None:
        return whole
    domains = whole.domains.copy()
    if (guessed := (domains == len(known.domain_tokens)) & (whole.items < known.n_items)).any():
        progress.warn(f"{guessed.sum():,} events have no domain that the run knows, and get their item's usual one.")
        domains[guessed] = usual_domains(known)[whole.items[guessed]]
    return replace(whole, domain_tokens=[*known.domain_tokens, "(unknown)"]).with_columns(domains=domains)


class _Fixed(Model):
    """Gives every history the same scores (V)."""

    def __init__(self, scores: torch.Tensor) -> None:
        super().__init__()
        self._scores = scores

    def scorer(self) -> Scorer:
        return lambda batch: self._scores.repeat(len(batch.at), 1)


class _Cases:
    """The later events that have a history, and their ranks. All start as misses."""

    def __init__(
        self, known: Dataset, whole: Dataset, settings: NextItemSettings, device: torch.device, progress: Progress
    ) -> None:
        self._known, self._settings, self._device, self._progress = known, settings, device, progress
        self.protocol, self.events = Protocol.of(settings, "test"), whole.targets(Split.TEST)
        items = np.where(whole.items < known.n_items, whole.items, 0)
        owners = np.where(whole.sequence_users < known.n_users, whole.sequence_users, 0)
        self._data = append_events.in_terms_of(known, replace(whole, items=items, sequence_users=owners))
        listed = items[self.events] > 0
        if whole.domains is not None and settings["candidates"] == "domain":
            listed[listed] = known.domain_items[whole.domains[self.events[listed]], items[self.events[listed]]]
        known_before: np.ndarray = np.cumsum(items > 0) - (items > 0)
        has_history = known_before[whole.history_end(self.events)] > known_before[whole.first_of(self.events)]
        self.kinds = np.where(listed, np.where(has_history, _BY_MODEL, _FALLBACK), _UNKNOWN)
        self.of_new_user = owners[whole.sequence_of(self.events)] == 0
        self.ranking = Ranking.of_misses(
            case_numbers(whole, self.events, settings), known.n_items, list_length(settings)
        )
        self._replay = Replay(
            replace(self._data, split=known.split, parts=np.where(items > 0, whole.parts, Split.CONTEXT)), settings
        )
        self.short = 0

    def rank(self, model: Model, chosen: np.ndarray, skip_unknown: bool) -> None:
        """`chosen` is a mask of the cases. Unknown items are taken out of their histories, or stay as padding."""
        if not chosen.any():
            return
        parts = np.where(self._data.parts == Split.TEST, Split.CONTEXT, self._data.parts).astype(np.int8)
        parts[self.events[chosen]] = Split.TEST
        data = replace(self._data, parts=parts)
        data = append_events.only_events(data, data.items > 0) if skip_unknown else data
        if data.domains is not None:  # Later events must not add to a domain's candidates.
            vars(data)["domain_items"] = self._known.domain_items
        replay = self._replay if model.reads_trend or self._replay.refresh else None
        asking = Asking(data, self._settings, self._device, model.pools_baskets, replay)
        [outcome] = outcomes_of(model, asking, Split.TEST, [self.protocol], self._progress)
        self.ranking.fill(chosen, outcome.ranking)
        self.short += outcome.short_cases


def _rank_all(cases: _Cases, model: Model, popular: Model, progress: Progress) -> None:
    cases.rank(model, (cases.kinds == _BY_MODEL) & ~cases.of_new_user, skip_unknown=True)
    newcomers = (cases.kinds == _BY_MODEL) & cases.of_new_user
    try:
        cases.rank(model, newcomers, skip_unknown=True)
    except InputError:  # It has weights for each user, or reads their columns.
        progress.warn(
            f"This model serves known users only, so {newcomers.sum():,} cases of new users get the fallback."
        )
        cases.kinds[newcomers] = _FALLBACK
    cases.rank(popular, cases.kinds == _FALLBACK, skip_unknown=False)


def lists_new_items(settings: NextItemSettings) -> bool:
    return bool(settings["refresh"]) and registry.find(settings["model"]).origin == "recx"


class Served(NamedTuple):
    """A run as it is served."""

    data: Dataset
    load: Callable[[Dataset], Model]  # Gives its model for that data, which may have gained items.
    half_life: float  # Of the fallback.
    settings: NextItemSettings
    device: torch.device
    shaped: Callable[[Model], Model] = lambda model: model


def _ranked(served: Served, whole: Dataset, progress: Progress) -> tuple[_Cases, Dataset]:
    """The test cases of `whole`, whose ids start with the run's. With them, the run's data as the lists knew it."""
    trained, settings = served.data, served.settings
    trained = append_events.with_items(trained, whole.item_tokens) if lists_new_items(settings) else trained
    cases = _Cases(known := trained.all_for_training(), whole, settings, served.device, progress)
    popular: Any = _Fixed(torch.as_tensor(recent_popularity(known, settings["recent_days"]), device=served.device))
    if settings["refresh"]:
        popular = build_model(settings | {"model": "Trending"}, known, served.device)
        popular.half_life.fill_(served.half_life)
    _rank_all(cases, served.shaped(served.load(trained)), served.shaped(popular), progress)
    return cases, known


def ranks_on(served: Served, other: Dataset, name: str, progress: Progress) -> Ranking:
    """Of the test cases of another run's data, which also gives the histories."""
    known = served.data
    needed = [column for column in wanted_columns(served.settings)[0] if column in known.columns]
    whole = append_events.with_ids_of(known, _in_codes_of(known, other, needed, name, progress))
    whole = whole.with_columns(domains=None, shown_domains=None) if known.domains is None else whole
    return _ranked(served, _with_usual_domains(known, whole, progress), progress)[0].ranking


def report_on(served: Served, progress: Progress) -> dict[str, Any]:
    """The settings name the new log."""
    known, settings = served.data.all_for_training(), served.settings
    whole = append_events.continued(known, _read(known, settings, progress), settings, progress)
    whole, counts = _with_usual_domains(known, whole, progress), append_events.later_counts(known, whole)
    if types := settings["target_events"]:
        wanted = np.isin(whole.columns[settings["EVENT_FIELD"]], event_codes(known, settings["EVENT_FIELD"], types))
        whole = replace(whole, parts=np.where(wanted, whole.parts, Split.CONTEXT).astype(np.int8))
    whole = with_chosen_cases(with_distinct_targets(whole), settings)
    counts |= {
        "test_cases": len(np.unique(case_numbers(whole, whole.targets(Split.TEST), settings))),
        "first_events": int((whole.parts[whole.offsets[:-1]] == Split.TEST).sum()),
    }
    progress.note(append_events.COUNTS_IN_WORDS.format(**counts))
    if counts["first_events"]:
        progress.note(f"{counts['first_events']:,} of them are a user's first event, which is never a case.")
    if not counts["test_cases"]:
        raise NoData(f"No later event of {settings['dataset']} is a target that follows an event of the same user.")
    cases, known = _ranked(served, whole, progress)
    by_rank = settings | {"metrics": [name for name in settings["metrics"] if name not in LIST_METRICS]}
    metrics = compute_metrics(cases.ranking, known, by_rank)
    if (ranked := cases.kinds != _UNKNOWN).any():  # The metrics of whole lists are of the cases that were ranked.
        metrics = compute_metrics(cases.ranking[ranked], known, settings) | metrics
    report = Outcome(Split.TEST, cases.protocol, metrics, cases.ranking, cases.short).report(
        whole.with_columns(allowed=known.allowed), by_rank
    )
    report["protocol"].pop("fit_validation", None)
    groups = {kind: cases.ranking[cases.kinds == index] for index, kind in enumerate(_KINDS)}
    report["test_by_case"] = {
        kind: {"cases": group.count_cases(), **(compute_metrics(group, known, by_rank) if len(group.ranks) else {})}
        for kind, group in groups.items()
    }
    return report | {"counts": counts}

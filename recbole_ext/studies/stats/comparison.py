"""Variants against a baseline on the same test cases, and merged domains against one domain alone."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.errors import BadArgument, InputError, NotFound, quoted, some
from recbole_ext.runs.finished import Finished
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.stats.arms import Arm, Scored, on_common_cases, paired, run_warnings, study_arms, with_holm

_GROUPS = ("history_length", "domain", "switch")


def _settings_apart(ours: Scored, theirs: Scored) -> int:
    settings = theirs.arm.runs[0].settings
    return sum(settings.get(key) != value for key, value in ours.arm.runs[0].settings.items() if key != "seed")


def _pairs(column: Sequence[Scored]) -> Iterator[tuple[Scored, Scored, Scored]]:
    """The merged arm of the same model whose settings are closest to a single-domain arm's; that arm; and its whole."""
    for alone in (one for one in column if one.cases[0].part_of):
        if merged := [one for one in column if not one.cases[0].part_of and one.arm.model == alone.arm.model]:
            with suppress(InputError):
                yield *on_common_cases(min(merged, key=partial(_settings_apart, alone)), alone), alone


def transfer(column: Sequence[Scored]) -> Iterator[dict[str, Any]]:
    """`column` has the arms of one data set under one metric."""
    for ours, theirs, alone in _pairs(column):
        domain = {"domain": alone.arm.runs[0].settings["single_domain"]}
        for group, mask in {"all": None, **ours.cases[0].groups.get("switch", {})}.items():
            means = {"merged": ours.mean(mask), "alone": theirs.mean(mask)}
            yield paired(ours, theirs, mask) | domain | {"group": group} | means


def attention_by_outcome(column: Sequence[Scored]) -> Iterator[dict[str, Any]]:
    """The AutoCDSR paper's table: attention across domains, by whether the single and the merged model were right.

    A case is right if it scores above 0. Runs are matched by seed, and cases are pooled over the seeds. Each model on
    the merged one's backbone is shown on the same cases.
    """
    for merged, single, alone in _pairs(column):
        shown = []
        for one in column:
            backbone = one.arm.runs[0].settings.get("backbone", one.arm.model)
            if backbone == merged.arm.model and not one.cases[0].part_of and one.cases[0].attention is not None:
                with suppress(InputError):
                    shown.append(on_common_cases(one, alone)[0])
        by_seed = [
            {run.result["seed"]: cases for run, cases in zip(one.arm.runs, one.cases, strict=True)}
            for one in (single, merged, *shown)
        ]
        if not (seeds := sorted(set.intersection(*map(set, by_seed)))):
            continue
        rights = [np.concatenate([cases[seed].values > 0 for seed in seeds]) for cases in by_seed[:2]]
        about = {
            "dataset": alone.arm.dataset,
            "metric": alone.metric,
            "domain": alone.arm.runs[0].settings["single_domain"],
        }
        for one, cases in zip(shown, by_seed[2:], strict=True):
            attention = np.concatenate([np.asarray(cases[seed].attention) for seed in seeds])
            for of_single, of_merged in itertools.product((True, False), repeat=2):
                if (mask := (rights[0] == of_single) & (rights[1] == of_merged)).any():
                    outcome = {"alone_right": of_single, "merged_right": of_merged, "cases": int(mask.sum())}
                    yield about | {"name": one.arm.name} | outcome | {"attention": float(attention[mask].mean())}


def metric_names(given: str | Sequence[str] | None) -> list[str]:
    """From one name, from several, or from names with commas between them."""
    texts = [given] if isinstance(given, str) else given or ()
    return list(dict.fromkeys(name.strip().lower() for text in texts for name in text.split(",") if name.strip()))


class Comparison:
    """Within a data set, each later arm against the first. Unless `strict`, what cannot be paired is only listed."""

    def __init__(
        self, arms: Sequence[Arm], metrics: Sequence[str], protocol: str | None, strict: bool, bases: Mapping[str, str]
    ) -> None:
        """An arm that `bases` names is set against that earlier arm instead."""
        self._bases = bases
        self.scored: list[Scored] = []
        self._refused: dict[tuple[str, str], str] = {}
        self._pairs: list[tuple[Scored, Scored]] = []
        self.warnings: dict[str, None] = {}
        for arm in arms:
            first = next(other for other in arms if strict or other.dataset == arm.dataset)
            for metric in metrics or [first.runs[0].task.default_metric(first.runs[0]).lower()]:
                try:
                    self._add(Scored.of(arm, metric, protocol), first)
                except InputError as error:
                    if strict or arm is first:
                        raise
                    self._refused.setdefault((arm.dataset, arm.name), str(error))

    def _add(self, ours: Scored, first: Arm) -> None:
        self.warnings |= dict.fromkeys(run_warnings(ours.arm.runs, ours.cases, first.runs[0]))
        self.scored.append(ours)
        if ours.arm is not first:
            column = self.columns()[ours.arm.dataset, ours.metric]
            baseline = column.get(self._bases.get(ours.arm.name, "")) or next(
                one for one in self.scored if one.arm is first and one.metric == ours.metric
            )
            self._pairs.append(on_common_cases(ours, baseline))

    def columns(self) -> dict[tuple[str, str], dict[str, Scored]]:
        """By data set and metric, and then by variant."""
        found: dict[tuple[str, str], dict[str, Scored]] = {}
        for one in self.scored:
            found.setdefault((one.arm.dataset, one.metric), {})[one.arm.name] = one
        return found

    def record(self) -> dict[str, Any]:
        """What `--json` prints."""
        tests: dict[str, list[dict[str, Any]]] = {"comparisons": [], **{f"by_{kind}": [] for kind in _GROUPS}}
        for ours, baseline in self._pairs:
            tests["comparisons"].append(paired(ours, baseline))
            for kind, masks in baseline.cases[0].groups.items():
                tests[f"by_{kind}"] += [
                    paired(ours, baseline, mask) | {"group": group} for group, mask in masks.items()
                ]
        columns = [list(column.values()) for column in self.columns().values()]
        tests["transfer"] = [row for column in columns for row in transfer(column)]
        attention = {"attention": [row for column in columns for row in attention_by_outcome(column)]}
        refused = [{"dataset": key[0], "name": key[1], "reason": reason} for key, reason in self._refused.items()]
        adjusted = {key: _with_holm_by_metric(rows) for key, rows in tests.items()}
        variants = [one.entry() for one in self.scored]
        return {"variants": variants, **adjusted, **attention, "not_compared": refused, "warnings": list(self.warnings)}


def _with_holm_by_metric(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """So that asking for another metric changes no p-value."""
    metrics = dict.fromkeys(row["metric"] for row in rows)
    return [row for metric in metrics for row in with_holm([row for row in rows if row["metric"] == metric])]


def full_models(arms: Sequence[Arm], study: StudyFolder) -> dict[str, str]:
    """From each ablation to the variant that it is `like` or, if none says so, to the first variant of its model."""
    whole = {arm.name: arm.model for arm in arms if not arm.runs[0].settings.get("single_domain")}
    first = {model: name for name, model in reversed(whole.items())}
    bases = {name: study.bases.get(name, name) if study.bases else first[model] for name, model in whole.items()}
    return {name: base for name, base in bases.items() if base != name and base in whole and name not in study.sweeps}


def _baseline_first(arms: list[Arm], baseline: str | None) -> list[Arm]:
    if baseline is not None and baseline not in (names := dict.fromkeys(arm.name for arm in arms)):
        raise NotFound(f"There is no finished {quoted(baseline)}, only {some(names, 20)}.", name=baseline)
    datasets = [arm.dataset for arm in arms]
    return sorted(arms, key=lambda arm: (datasets.index(arm.dataset), arm.name != baseline))


def compare(
    paths: Sequence[str | Path],
    metric: str | Sequence[str] | None = None,
    protocol: str | None = None,
    baseline: str | None = None,
) -> dict[str, Any]:
    """Compare run folders with the first, or a study's variants with its first. Returns what `--json` prints."""
    folders = [Path(path) for path in paths]
    if not any(map(StudyFolder.is_one, folders)):
        if len(folders) < 2:
            raise BadArgument("Give two or more runs, or the folder of a study.")
        runs = [Finished(folder) for folder in folders]
        arms = [Arm(str(run.result.get("dataset")), str(run.run.folder), [run]) for run in runs]
        arms = sorted(_baseline_first(arms, baseline), key=lambda arm: arm.name != baseline) if baseline else arms
        return Comparison(arms, metric_names(metric), protocol, strict=True, bases={}).record()
    if len(folders) > 1:
        raise BadArgument("A study is compared alone. To set its runs beside others, name their folders.")
    study = StudyFolder.open(folders[0])
    arms = _baseline_first(study_arms(study), baseline)
    metrics, bases = metric_names(metric or study.metric), {} if baseline else full_models(arms, study)
    return Comparison(arms, metrics, protocol or study.protocol, strict=False, bases=bases).record()

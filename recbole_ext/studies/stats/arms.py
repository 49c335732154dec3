"""A variant's runs on one data set: whether they can be pooled, their scores, and the paired test of two such arms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recbole_ext.config.kinds import Mark
from recbole_ext.errors import Mismatch, NoData, quoted, some
from recbole_ext.runs.finished import Cases, Finished
from recbole_ext.runs.provenance import differing
from recbole_ext.significance import LEVEL, Estimate, by_unit, estimate, holm
from recbole_ext.studies.folder import StudyFolder

_OF_THE_CASES = ("data or split", "the ids of their test cases", "candidates (repeats)")


def _source_difference(ours: Finished, theirs: Finished) -> str | None:
    model, sources = ours.settings.get("model"), (ours.provenance.source, theirs.provenance.source)
    files = differing(*sources) if all(sources) and model == theirs.settings.get("model") else []
    return f"the source of {model} ({some(files)})" if files else None


def _provenance_difference(ours: Finished, theirs: Finished) -> str | None:
    parts = ours.provenance.data_difference(theirs.provenance)
    return f"their data ({some(parts)})" if parts else _source_difference(ours, theirs)


def why_not_pooled(runs: Sequence[Finished]) -> str | None:
    """Why these runs are not seeds of one experiment."""
    first, schema = runs[0], runs[0].task.schema()
    free = {"seed", "preset", *schema.marked(Mark.MACHINE), *schema.marked(Mark.RESUME)} - {
        *schema.marked(Mark.CONTROL)
    }
    for index, run in enumerate(runs[1:], 1):
        keys = [
            key for key, value in run.settings.items() if key not in free and first.settings.get(key, value) != value
        ]
        for other in runs[:index]:
            pair = f"{other.run.folder} and {run.run.folder}"
            if what := some(keys) or _provenance_difference(run, other):
                return f"{pair} differ in {what}. Delete the outdated runs, and run the study again."
            if run.settings.get("seed") == other.settings.get("seed"):
                return f"{pair} have the same seed. Delete the copy, and run the study again."
    return None


def run_warnings(runs: Sequence[Finished], cases: Sequence[Cases], baseline: Finished) -> Iterator[str]:
    """What a reader of these runs' scores, beside the baseline's, has to know."""
    for run, own in zip(runs, cases, strict=True):
        yield from (f"{run.run.folder}: {text}" for text in (*run.task.warnings(run.result), *own.warnings))
        if warning := run.run.unchecked():
            yield warning
        if edited := run.provenance.source_change(str(run.settings.get("model"))):
            yield f"{edited} since {run.run.folder} was trained. Its scores are those of the earlier source."
        for key in (run.task.step_key, "stopping_step"):
            if run.settings.get(key) != runs[0].settings.get(key):
                yield f"{runs[0].run.folder} and {run.run.folder} are pooled as seeds, but differ in {key}."
    if what := _provenance_difference(runs[0], baseline):
        yield f"{runs[0].run.folder} and {baseline.run.folder} differ in {what}."
    ours, theirs = runs[0].settings, baseline.settings
    unequal = [key for key in baseline.task.equal_in_studies if ours.get(key) != theirs.get(key)]
    if unequal and ours["model"] != theirs["model"] and runs[0].entry.learns and baseline.entry.learns:
        yield f"{ours['model']} and {theirs['model']} differ in {some(unequal)}, and not only in their methods."


@dataclass(frozen=True)
class Arm:
    """Runs that differ in their seeds alone."""

    dataset: str
    name: str
    runs: list[Finished]

    @property
    def model(self) -> str:
        return str(self.runs[0].settings.get("model"))

    @property
    def is_fixed(self) -> bool:
        """Whether it has one run, which no other seed would change."""
        return len(self.runs) == 1 and self.runs[0].entry.is_fixed

    @property
    def valid_metric(self) -> str:
        return str(self.runs[0].settings.get("valid_metric")).lower()

    def validation(self, metric: str | None = None) -> float | None:
        """The mean over seeds, by default of the score that chose each run's weights."""
        scores = [run.result.get("valid", {}).get(metric or self.valid_metric) for run in self.runs]
        return None if None in scores else float(np.mean(scores))

    @property
    def still_improving(self) -> bool:
        """Whether a run's best validation score was its last, so that more training might change its test score."""
        ends = (
            run.result.get("valid") and run.result.get("best_step") == len(run.result["history"]) for run in self.runs
        )
        return self.runs[0].entry.learns and any(ends)

    def seconds(self) -> float:
        """Of training, for one run."""
        return float(np.mean([sum(entry["train_seconds"] for entry in run.result["history"]) for run in self.runs]))


def study_arms(study: StudyFolder) -> list[Arm]:
    """The study's arms that have at least one finished run, and any baseline that their task scores without a run."""
    arms = []
    for dataset in study.datasets:
        own = []
        for variant in study.variants:
            folders = (study.run_folder(dataset, variant, seed) for seed in study.seeds_of(variant))
            if runs := [Finished(folder) for folder in folders if (folder / "result.json").exists()]:
                own.append(Arm(dataset, variant, runs))
        baseline = own[0].runs[0].task.built_in_baseline(own[0].runs[0]) if own else None
        if baseline and baseline.entry.name not in study.variants:
            own.append(Arm(dataset, baseline.entry.name, [baseline]))
        arms += own
    if not arms:
        raise NoData(f"{study.path} has no finished run.")
    return arms


def _difference(ours: Cases, theirs: Cases, ignored: tuple[str, ...] = ()) -> str | None:
    """Why two runs' cases cannot be paired."""
    names = [name for name in ours.conditions | theirs.conditions if name not in ignored]
    different = [name for name in names if ours.conditions.get(name) != theirs.conditions.get(name)]
    if not different and len(ours.units) != len(theirs.units):
        different = ["number of cases"]
    if not different:
        return None
    hint = " --protocol chooses a protocol that both have." if "candidates" in different[0] else ""
    return f"they differ in {different[0]}.{hint}"


@dataclass(frozen=True)
class Scored:
    """An arm's cases under one metric, for each of its runs."""

    arm: Arm
    metric: str
    cases: list[Cases]

    @classmethod
    def of(cls, arm: Arm, metric: str, protocol: str | None) -> "Scored":
        cases = [run.cases(metric, protocol) for run in arm.runs]
        unpaired = (_difference(other, cases[0]) for other in cases)
        if reason := why_not_pooled(arm.runs) or next(filter(None, unpaired), None):
            raise Mismatch(f"The seeds of {quoted(arm.name)} cannot be pooled: {reason}")
        return cls(arm, metric, cases)

    @property
    def sign(self) -> int:
        """-1 if smaller scores are better."""
        return -1 if self.metric.endswith("logloss") else 1

    def scores(self, mask: np.ndarray | None = None) -> np.ndarray:
        """(seeds, units)"""
        rows = slice(None) if mask is None else mask
        return np.stack([by_unit(cases.values[rows], cases.units[rows]) for cases in self.cases])

    def mean(self, mask: np.ndarray | None = None) -> float:
        return float(self.scores(mask).mean())

    def deviation(self) -> float | None:
        """The standard deviation over seeds."""
        return float(self.scores().mean(1).std(ddof=1)) if len(self.cases) > 1 else None

    def interval(self, found: Estimate) -> dict[str, Any]:
        unit = self.arm.runs[0].task.unit
        covers = f"{unit} and seeds" if found.covers_seeds else unit
        return {"interval": found.interval and list(found.interval), "covers": covers}

    def entry(self) -> dict[str, Any]:
        scores = self.scores()
        return {
            "dataset": self.arm.dataset,
            "name": self.arm.name,
            "metric": self.metric,
            "protocol": self.cases[0].protocol,
            "seeds": [run.result.get("seed") for run in self.arm.runs],
            "values": scores.mean(1).tolist(),
            "mean": float(scores.mean()),
            "deviation": self.deviation(),
            "valid": self.arm.validation(),
            "valid_metric": self.arm.valid_metric,
            "still_improving": self.arm.still_improving,
            **self.interval(estimate(scores)),
        }


def _narrowed(merged: Scored, alone: Scored) -> tuple[Scored, Scored] | None:
    """If `alone` has one domain of `merged`: both on that domain's cases, and with the groups of `merged`."""
    whole, part = merged.cases[0], alone.cases[0]
    if part.part_of != whole.conditions["data or split"] or whole.events is None or part.events is None:
        return None
    if whole.protocol.get("candidates") != "domain":
        raise Mismatch(
            f"{quoted(merged.arm.name)} ranks the items of all domains, and {quoted(alone.arm.name)} of one."
        )
    order = np.argsort(whole.events)
    rows = order[np.searchsorted(whole.events, part.events, sorter=order)]
    narrowed = [cases.select(rows) for cases in merged.cases]
    grouped = [replace(cases, groups=narrowed[0].groups) for cases in alone.cases]
    return replace(merged, cases=narrowed), replace(alone, cases=grouped)


def on_common_cases(ours: Scored, theirs: Scored) -> tuple[Scored, Scored]:
    """The two, ready to be paired. Their cases must be the same, or those of one domain and of the merged data."""
    ignored: tuple[str, ...] = _OF_THE_CASES
    if pair := _narrowed(ours, theirs):
        ours, theirs = pair
    elif pair := _narrowed(theirs, ours):
        theirs, ours = pair
    else:
        ignored = ()
    if reason := _difference(ours.cases[0], theirs.cases[0], ignored):
        raise Mismatch(f"{quoted(ours.arm.name)} cannot be paired with {quoted(theirs.arm.name)}: {reason}")
    return ours, theirs


def same_cases(ours: Scored, theirs: Scored) -> bool:
    return _difference(ours.cases[0], theirs.cases[0]) is None


def paired(ours: Scored, theirs: Scored, mask: np.ndarray | None = None) -> dict[str, Any]:
    scores, baseline = ours.scores(mask), theirs.scores(mask)
    found = estimate(scores, baseline, ours.arm.is_fixed + theirs.arm.is_fixed)
    return {
        "dataset": ours.arm.dataset,
        "name": ours.arm.name,
        "baseline": theirs.arm.name,
        "metric": ours.metric,
        "units": scores.shape[1],
        "difference": found.value,
        "relative": found.value / baseline.mean() if baseline.mean() else None,
        **ours.interval(found),
        "p_unadjusted": found.p_value,
        "still_improving": [one.arm.name for one in (ours, theirs) if one.arm.still_improving],
    }


def with_holm(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    adjusted = holm([row["p_unadjusted"] for row in rows])
    return [row | {"p_value": p, "significant": p < LEVEL} for row, p in zip(rows, adjusted, strict=True)]

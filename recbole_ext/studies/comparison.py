"""Variants against a baseline, on the same test cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.errors import InputError, quoted, some
from recbole_ext.runs.finished import Cases, Finished
from recbole_ext.studies.agreement import cautions, why_not_pooled
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.significance import Estimate, by_unit, estimate, holm

LEVEL = 0.05


@dataclass(frozen=True)
class Arm:
    """Runs that differ in their seeds alone."""

    dataset: str
    name: str
    runs: list[Finished]


def study_arms(study: StudyFolder) -> list[Arm]:
    """The study's arms that have at least one finished run."""
    arms = []
    for dataset in study.datasets:
        for variant in study.variants:
            folders = (study.run_folder(dataset, variant, seed) for seed in study.seeds)
            if runs := [Finished(folder) for folder in folders if (folder / "result.json").exists()]:
                arms.append(Arm(dataset, variant, runs))
    if not arms:
        raise InputError(f"{study.path} has no finished run.")
    return arms


def _difference(ours: Cases, theirs: Cases) -> str | None:
    """Why two runs' cases cannot be paired."""
    names = ours.conditions | theirs.conditions
    different = [name for name in names if ours.conditions.get(name) != theirs.conditions.get(name)]
    if not different and len(ours.units) != len(theirs.units):
        different = ["number of cases"]
    if not different:
        return None
    hint = " --protocol chooses a protocol that both have." if "candidates" in different[0] else ""
    return f"they differ in {different[0]}.{hint}"


def _scores(runs: list[Cases], mask: np.ndarray | None = None) -> np.ndarray:
    rows = slice(None) if mask is None else mask
    return np.stack([by_unit(cases.values[rows], cases.units[rows]) for cases in runs])


def _interval(found: Estimate, unit: str) -> dict[str, Any]:
    covers = f"{unit} and seeds" if found.covers_seeds else unit
    return {"interval": found.interval and list(found.interval), "covers": covers}


def _entry(arm: Arm, cases: list[Cases], metric: str) -> dict[str, Any]:
    scores = _scores(cases)
    return {
        "dataset": arm.dataset,
        "name": arm.name,
        "metric": metric,
        "protocol": cases[0].protocol,
        "seeds": [run.result.get("seed") for run in arm.runs],
        "values": scores.mean(1).tolist(),
        "mean": float(scores.mean()),
        "deviation": float(scores.mean(1).std(ddof=1)) if len(scores) > 1 else None,
        **_interval(estimate(scores), arm.runs[0].task.unit),
    }


def _paired(ours: list[Cases], theirs: list[Cases], mask: np.ndarray | None, unit: str) -> dict[str, Any]:
    scores, baseline = _scores(ours, mask), _scores(theirs, mask)
    found = estimate(scores, baseline)
    return {
        "units": scores.shape[1],
        "difference": found.value,
        "relative": found.value / baseline.mean() if baseline.mean() else None,
        **_interval(found, unit),
        "p_unadjusted": found.p_value,
    }


def _with_holm(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    adjusted = holm([row["p_unadjusted"] for row in rows])
    return [row | {"p_value": p, "significant": p < LEVEL} for row, p in zip(rows, adjusted, strict=True)]


def compare_arms(arms: Sequence[Arm], metric: str | None, protocol: str | None, strict: bool) -> dict[str, Any]:
    """Within a data set, each later arm against the first. Unless `strict`, what cannot be paired is only listed."""
    entries, refused, baselines = [], [], {}
    warnings: list[str] = []
    found: dict[str, list[dict[str, Any]]] = {"comparisons": [], "by_history_length": [], "by_domain": []}
    for arm in arms:
        first = next(other for other in arms if strict or other.dataset == arm.dataset)
        name = (metric or first.runs[0].task.default_metric(first.runs[0])).lower()
        try:
            cases = [run.cases(name, protocol) for run in arm.runs]
            unpaired = (_difference(other, cases[0]) for other in cases)
            if reason := why_not_pooled(arm.runs) or next(filter(None, unpaired), None):
                raise InputError(f"The seeds of {quoted(arm.name)} cannot be pooled: {reason}")
            warnings += cautions(arm.runs, first.runs[0])
            warnings += [caution for one in cases for caution in one.cautions]
            entries.append(_entry(arm, cases, name))
            if arm is first:
                baselines[first.dataset] = cases
                continue
            baseline = baselines[first.dataset]
            if reason := _difference(cases[0], baseline[0]):
                raise InputError(f"{quoted(arm.name)} cannot be paired with {quoted(first.name)}: {reason}")
        except InputError as error:
            if strict or arm is first:
                raise
            refused.append({"dataset": arm.dataset, "name": arm.name, "reason": str(error)})
            continue
        about = {"dataset": arm.dataset, "name": arm.name, "baseline": first.name, "metric": name}
        unit = arm.runs[0].task.unit
        found["comparisons"].append(about | _paired(cases, baseline, None, unit))
        for kind, masks in baseline[0].groups.items():
            for group, mask in masks.items():
                found[f"by_{kind}"].append(about | {"group": group} | _paired(cases, baseline, mask, unit))
    tests = {key: _with_holm(rows) for key, rows in found.items()}
    return {"variants": entries, **tests, "not_compared": refused, "warnings": list(dict.fromkeys(warnings))}


def _baseline_first(arms: list[Arm], baseline: str | None) -> list[Arm]:
    if baseline is not None and baseline not in (names := dict.fromkeys(arm.name for arm in arms)):
        raise InputError(f"There is no finished {quoted(baseline)}, only {some(names, 20)}.")
    datasets = [arm.dataset for arm in arms]
    return sorted(arms, key=lambda arm: (datasets.index(arm.dataset), arm.name != baseline))


def compare(
    paths: Sequence[str | Path], metric: str | None = None, protocol: str | None = None, baseline: str | None = None
) -> dict[str, Any]:
    """Compare run folders with the first, or a study's variants with its first. Returns what `--json` prints."""
    folders = [Path(path) for path in paths]
    if not any(map(StudyFolder.is_one, folders)):
        if len(folders) < 2:
            raise InputError("Give two or more runs, or the folder of a study.")
        runs = [Finished(folder) for folder in folders]
        arms = [Arm(str(run.result.get("dataset")), str(run.run.folder), [run]) for run in runs]
        arms = sorted(_baseline_first(arms, baseline), key=lambda arm: arm.name != baseline) if baseline else arms
        return compare_arms(arms, metric, protocol, strict=True)
    if len(folders) > 1:
        raise InputError("A study is compared alone. To set its runs beside others, name their folders.")
    study = StudyFolder.open(folders[0])
    arms = _baseline_first(study_arms(study), baseline)
    return compare_arms(arms, metric or study.metric, protocol or study.protocol, strict=False)

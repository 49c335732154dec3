"""The next-item task."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.display import Table, protocol_name
from recbole_ext.errors import InputError, quoted
from recbole_ext.next_item.evaluation.protocols import Protocol, cold_notes, repeats_advice, table_protocols
from recbole_ext.next_item.loading import load_dataset as load_data  # noqa: F401
from recbole_ext.next_item.settings import (
    NextItemSettings,
    check,  # noqa: F401
)
from recbole_ext.next_item.warm_start.settings import leakage_warnings
from recbole_ext.runs.finished import Cases, Finished, ids_digest, read_table
from recbole_ext.runs.folder import Run, reading
from recbole_ext.tasks import RunData

name, step_key, unit, federated = "next_item", "epochs", "users", False
property_files: tuple[str, ...] = ("packed",)
job_class, run_class = "next_item.job:NextItemJob", "next_item.recommender:Recommender"
Settings: type = NextItemSettings
Data: type[RunData] = Dataset
_IN_EACH_ROW = ("split", "mode", "mask_seen", "sampler", "eval_seed", "cases_with_fewer_negatives")


def weight_files(run: Run, settings: NextItemSettings) -> dict[Part, Path]:
    """By the last part that each was trained on. The last of them is served. An unfinished run may lack some."""
    files = {Part.TRAIN: run.best_file}
    files |= {Part.VALID: run.with_valid_file} if settings["fit_validation"] else {}
    files |= {Part.TEST: run.refit_file} if settings["refit"] else {}
    return {part: path for part, path in files.items() if path.exists() or run.result_file.exists()}


def warnings(result: dict[str, Any]) -> list[str]:
    return list(leakage_warnings(result))


def summary(result: dict[str, Any], settings: NextItemSettings) -> Iterator[str]:
    if share := result.get("repeat_share"):
        yield repeats_advice(share)
    yield from cold_notes(result["counts"])
    if text := result.get("text"):
        yield f"Item text from {text['encoder']}, for {text['coverage']:.1%} of items"
    if result["valid"]:
        metric = settings["valid_metric"].lower()
        score = f"{metric} {result['valid'][metric]:.4f} ({protocol_name(result['valid_protocol'])})"
        chosen = f"Epoch {result['best_step']} of {len(result['history'])} is best on validation"
        yield f"{'Validation' if result.get('train_mode') == 'counting' else chosen}: {score}"
    if blend := result.get("blend"):
        yield f"These scores are of a blend, which adds {blend['model']}'s scores with the weight {blend['weight']:g}."
    if "cross_domain_attention" in result:
        yield f"Share of attention that crosses domains: {result['cross_domain_attention']:.4f}"


def tables(report: dict[str, Any], part: str) -> list[Table]:
    """A row for each protocol, and then rows for new and repeated targets and for each domain."""
    reports, protocol = report.get("protocols", [report]), report["protocol"]
    if not (names := list(dict.fromkeys(metric for one in reports for metric in one[part]))):
        return [Table(part, "There are no test cases.", [], [])]
    rows = [[protocol_name(one["protocol"]), *map(one[part].get, names)] for one in reports]
    unusual = [f"{key} {value}" for key, value in protocol.items() if key not in _IN_EACH_ROW]
    found = [Table(part, "", [f"{part.title()} ({', '.join([protocol['split'], *unusual])})", *names], rows)]
    if kinds := report.get(f"{part}_by_case"):
        rows = [[kind.replace("_", " "), *map(row.get, ["cases", *names])] for kind, row in kinds.items()]
        found.append(Table("by_case", "", ["By kind of case", "cases", *names], rows))
    if (kinds := report.get(f"{part}_by_repeat")) and kinds["repeat"]["cases"]:
        rows = [[kind, *map(row.get, ["cases", *names])] for kind, row in kinds.items()]
        found.append(Table("by_repeat", "", [f"By target ({protocol_name(protocol)})", "cases", *names], rows))
    if groups := report.get(f"{part}_by_domain"):
        total = {"cases": sum(group["cases"] for group in groups.values())}
        means = [(f"({kind} mean)", report[f"{part}_{kind}"] | total) for kind in ("macro", "micro")]
        rows = [[title, *map(row.get, ["cases", *names])] for title, row in [*groups.items(), *means]]
        found.append(Table("by_domain", "", [f"By domain ({protocol_name(protocol)})", "cases", *names], rows))
    if groups := report.get(f"{part}_by_switch"):
        rows = [[title, *map(row.get, ["cases", *names])] for title, row in groups.items()]
        found.append(Table("by_switch", "", ["By the domain of the event before", "cases", *names], rows))
    return found


_FROM_RANKS = {
    "ndcg": lambda ranks, k: 1 / np.log2(ranks + 1),
    "recall": lambda ranks, k: 1.0,
    "hit": lambda ranks, k: 1.0,
    "mrr": lambda ranks, k: 1 / ranks,
    "map": lambda ranks, k: 1 / ranks,
    "precision": lambda ranks, k: 1 / k,
}
_LENGTHS = {"1-4": 0, "5-9": 5, "10-19": 10, "20-49": 20, "50-199": 50, "200+": 200}  # From name to the least.
_IDS = ["user", "item", "history_length"]
_OF_CANDIDATES = ("mode", "sampler", "eval_seed", "candidates", "repeats", "mask_seen")


def ranking_metric(metric: str) -> tuple[str, int]:
    """Its kind and its cut-off."""
    if not (match := re.fullmatch(rf"({'|'.join(_FROM_RANKS)})@([1-9]\d{{0,5}})", metric.lower())):
        raise InputError(
            f"Cannot compare {quoted(metric)} by user. Give one of {', '.join(_FROM_RANKS)}, as in ndcg@10."
        )
    return match[1], int(match[2])


def default_metric(run: Finished) -> str:
    own = str(run.settings.get("valid_metric")).lower()
    return own if own.partition("@")[0] in _FROM_RANKS else "ndcg@10"


def comparable_by(settings: NextItemSettings, metric: str | None) -> list[str]:
    ranking_metric(metric or "ndcg@10")
    return [protocol.name for protocol in table_protocols(settings)]


def _by_case(ranks: np.ndarray, kind: str, k: int) -> np.ndarray:
    return np.where(ranks <= k, _FROM_RANKS[kind](ranks, k), 0.0)


def _protocol(report: dict[str, Any]) -> Protocol:
    described = report["protocol"]
    return Protocol(described["mode"], described["mask_seen"], described.get("sampler"))


def _reports(run: Finished) -> dict[str, dict[str, Any]]:
    """The result under each protocol, by its column in ranks.csv."""
    with reading(run.run.result_file):
        return {_protocol(report).name: report for report in run.result["protocols"]}


def _unmasked_repeats(run: Finished, report: dict[str, Any]) -> Iterator[str]:
    """The first release did not mask a target that was a repeat. Only the run's data shows whether that mattered."""
    if "test_by_repeat" not in report and _protocol(report).masks and run.run.events_file.exists():
        data = run.run.data(Dataset)
        if share := data.repeated[data.targets(Part.TEST)].mean():
            yield (
                f"{run.run.folder} is from an earlier release, which did not count a masked repeat as a miss. "
                f"{share:.1%} of its test cases are repeats, so its score is too high. `recx evaluate` corrects it."
            )


def cases(run: Finished, metric: str, protocol: str | None) -> Cases:
    (kind, k), reports = ranking_metric(metric), _reports(run)
    if (name := (protocol or next(iter(reports))).lower()) not in reports:
        raise InputError(f"{run.run.folder} has no protocol {quoted(protocol)}, only {', '.join(reports)}.")
    with reading(run.run.ranks_file):
        table = read_table(run.run.ranks_file, _IDS)
        if missing := [column for column in reports if column not in table]:
            raise ValueError(f"it has no column {missing[0]}, and result.json has that protocol")
        run.require_rows(len(table))
        ranks, described = table[name].to_numpy(np.int64), reports[name]["protocol"]
        places = min(5, run.settings.get("metric_decimal_place", 5))
        for score, stored in reports[name].get("test_micro", reports[name]["test"]).items():
            if score.partition("@")[0] in _FROM_RANKS:
                run.require_score(f"{name} {score}", _by_case(ranks, *ranking_metric(score)).mean(), stored, places)
        band = np.searchsorted(list(_LENGTHS.values()), table["history_length"].to_numpy(np.int64), "right") - 1
        groups = {"history_length": {title: band == i for i, title in enumerate(_LENGTHS) if (band == i).any()}}
        if "domain" in table:
            groups["domain"] = {one: (table["domain"] == one).to_numpy() for one in sorted(set(table["domain"]))}
        if "switch" in table and (switch := (table["switch"] == "1").to_numpy()).any():
            groups["switch"] = {
                name: mask for name, mask in (("same domain", ~switch), ("switch", switch)) if mask.any()
            }
        # Distinct negatives are unseen, so masking changes nothing there.
        keys = _OF_CANDIDATES[:-1] if described.get("sampler") == "distinct" else _OF_CANDIDATES
        conditions = {f"candidates ({key})": described.get(key) for key in keys}
        users = table["user"].factorize()[0]
        cautions = tuple(_unmasked_repeats(run, reports[name]))
        found = Cases(_by_case(ranks, kind, k), users, described, ids_digest(table[_IDS]), conditions, groups, cautions)
        events = table["event"].to_numpy(np.int64) if "event" in table else None
        attention = table["cross_domain_attention"].to_numpy(float) if "cross_domain_attention" in table else None
        return replace(found, events=events, attention=attention, part_of=run.result.get("merged_fingerprint"))

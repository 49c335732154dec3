"""The tables that comparisons and reports show."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recbole_ext.display import Table, protocol_name
from recbole_ext.errors import some
from recbole_ext.studies.comparison import LEVEL, Arm

_USUAL = ("mode", "mask_seen", "sampler", "eval_seed", "cases_with_fewer_negatives")


def protocol_in_full(protocol: dict[str, Any]) -> str:
    rest = {key: value if isinstance(value, list) else [value] for key, value in protocol.items() if key not in _USUAL}
    return "; ".join([protocol_name(protocol), *(f"{key}: {some(values)}" for key, values in rest.items())])


def _interval_cells(row: dict[str, Any]) -> list[Any]:
    return [*(row["interval"] or (None, None)), row["covers"]]


def _differences(key: str, title: str, rows: list[dict[str, Any]]) -> Table:
    group, cells = ["group"] if "group" in rows[0] else [], []
    for row in rows:
        about = [row[name] for name in ("dataset", "name", "baseline", *group, "units", "difference")]
        relative = None if row["relative"] is None else f"{row['relative']:.1%}"
        cells.append([*about, relative, *_interval_cells(row), row["p_value"], "yes" if row["significant"] else "no"])
    header = ["Data set", "Variant", "Against", *map(str.title, group), "n", "Difference", "Relative", "95% low"]
    note = f"Paired tests. p has Holm's correction within this table, and is judged at {LEVEL};"
    note += " the intervals have none."
    if any("seeds" not in row["covers"] for row in rows):
        note += " An interval that does not cover seeds is about these trained models, not about their methods."
    return Table(key, title, [*header, "95% high", "Covers", "p", "Significant"], cells, note)


def comparison_tables(found: dict[str, Any]) -> list[Table]:
    variants = found["variants"]
    metric = ", ".join(dict.fromkeys(row["metric"] for row in variants))
    protocols: dict[str, dict[str, None]] = {}
    for row in variants:
        protocols.setdefault(protocol_in_full(row["protocol"]), {})[row["name"]] = None
    whose = ["Protocol", *(f"For {', '.join(names)}" for names in list(protocols.values())[1:])]
    note = " ".join(f"{who}: {text}." for who, text in zip(whose, protocols, strict=True))
    scores = [
        [row["dataset"], row["name"], len(row["seeds"]), row["mean"], row["deviation"], *_interval_cells(row)]
        for row in variants
    ]
    header = ["Data set", "Variant", "Seeds", "Mean", "SD over seeds", "95% low", "95% high", "Covers"]
    tables = [Table("scores", f"Test {metric}", header, scores, note)]
    titles = {"comparisons": "", "by_history_length": ", by history length", "by_domain": ", by domain"}
    for key, title in titles.items():
        tables += [_differences(key, f"Differences in {metric}{title}", found[key])] if found[key] else []
    if refused := [list(row.values()) for row in found["not_compared"]]:
        tables.append(Table("not_compared", "Not compared", ["Data set", "Variant", "Why"], refused))
    return tables


def _by_protocol(result: dict[str, Any]) -> dict[str, dict[str, float]]:
    rows = {protocol_name(report["protocol"]): report["test"] for report in result.get("protocols", [])}
    others = {"test_cosine": "cosine matching", "test_last_round": "last round", "test_click_rate": "click rate alone"}
    own = protocol_name(result["protocol"]) if "protocol" in result else "this site"
    further = {f"{own}, {title}": result[key] for key, title in others.items() if key in result}
    return rows or {own: result["test"]} | further


def protocol_table(arms: Sequence[Arm]) -> Table:
    results = [[_by_protocol(run.result) for run in arm.runs] for arm in arms]
    names = list(dict.fromkeys(name for seeds in results for scores in seeds[0].values() for name in scores))

    def mean(seeds: list[dict[str, dict[str, float]]], protocol: str, name: str) -> float | None:
        values = [seed[protocol][name] for seed in seeds if name in seed.get(protocol, {})]
        return float(np.mean(values)) if values else None

    rows = [
        [arm.dataset, protocol, arm.name, *(mean(seeds, protocol, name) for name in names)]
        for arm, seeds in zip(arms, results, strict=True)
        for protocol in seeds[0]
    ]
    order = list(dict.fromkeys((row[0], row[1]) for row in rows))
    rows.sort(key=lambda row: order.index((row[0], row[1])))
    header = ["Data set", "Protocol", "Variant", *names]
    return Table("protocols", "Test scores by protocol", header, rows, "Means over seeds.")


def cost_table(arms: Sequence[Arm]) -> Table:
    rows = []
    for arm in arms:
        for run in arm.runs:
            result, metric = run.result, str(run.settings.get("valid_metric")).lower()
            seconds = round(sum(entry["train_seconds"] for entry in result["history"]))
            steps = [result["best_step"], len(result["history"]), result.get("valid", {}).get(metric), seconds]
            memory = result.get("peak_memory_mb")
            sizes = [memory and round(memory), result.get("parameters")]
            rows.append([arm.dataset, arm.name, str(result.get("seed")), *steps, *sizes])
    header = ["Data set", "Variant", "Seed", "Step kept", "Steps", "Validation", "Training, s", "Peak MB", "Parameters"]
    return Table("runs", "Runs", header, rows, "A step is an epoch or a round. It is chosen by the validation score.")

"""The tables that comparisons and reports show."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recbole_ext.display import Cell, PValue, Table, protocol_in_full, protocol_name
from recbole_ext.significance import LEVEL
from recbole_ext.studies.folder import Sweep
from recbole_ext.studies.stats.arms import Arm

_TITLES = {"dataset": "Data set", "name": "Variant", "baseline": "Against", "units": "n"}
_DIFFERENCES = {
    "comparisons": "",
    "by_history_length": ", by history length",
    "by_domain": ", by domain",
    "by_switch": ", by whether the target switches domain",
}


def _interval_cells(row: dict[str, Any]) -> list[Any]:
    return [*(row["interval"] or (None, None)), row["covers"]]


def _about(rows: list[dict[str, Any]], *keys: str) -> tuple[list[str], list[list[Any]]]:
    """The first columns of a table, and each row's cells in them. The metric is among them if there are several."""
    chosen = ["dataset", *(["metric"] if len({row["metric"] for row in rows}) > 1 else []), *keys]
    return [_TITLES.get(key, key.title()) for key in chosen], [[row[key] for key in chosen] for row in rows]


def marked(table: Table, improving: Sequence[Any]) -> Table:
    """With a last column that says, for each row, which runs were still improving. It is left out if none was."""
    if not any(improving):
        return table
    cells = (", ".join(own) if isinstance(own, list) else "yes" if own else "" for own in improving)
    return replace(
        table,
        header=[*table.header, "Still improving"],
        groups=table.groups and [*table.groups, ""],
        rows=[[*row, cell] for row, cell in zip(table.rows, cells, strict=True)],
        note=f"{table.note} A run that is still improving was best at its last step, so its score may be too low.",
    )


def _differences(key: str, title: str, rows: list[dict[str, Any]], *columns: str, lead: str = "") -> Table:
    header, cells = _about(rows, *columns, "units", "difference")
    for row, own in zip(rows, cells, strict=True):
        relative = None if row["relative"] is None else f"{row['relative']:.1%}"
        own += [relative, *_interval_cells(row), PValue(row["p_value"]), "yes" if row["significant"] else "no"]
    note = (
        f"{lead}Paired tests. p has Holm's correction within this table's rows of one metric, and is judged at {LEVEL};"
    )
    note += " the intervals have none."
    if any("seeds" not in row["covers"] for row in rows):
        note += " An interval that does not cover seeds is about these trained models, not about their methods."
    header += ["Relative", "95% low", "95% high", "Covers", "p", "Significant"]
    return marked(Table(key, title, header, cells, note), [row["still_improving"] for row in rows])


def protocol_note(protocols: Iterable[tuple[str, dict[str, Any]]]) -> str:
    """The first protocol, and then who has another. `protocols` are pairs of a name and its protocol."""
    whose: dict[str, dict[str, None]] = {}
    for name, protocol in protocols:
        whose.setdefault(protocol_in_full(protocol), {})[name] = None
    leads = ["Protocol", *(f"For {', '.join(names)}" for names in list(whose.values())[1:])]
    return " ".join(f"{lead}: {text}." for lead, text in zip(leads, whose, strict=False))


def _scores(rows: list[dict[str, Any]], metric: str) -> Table:
    (header, cells), usual = _about(rows, "name"), {row["dataset"]: row["protocol"] for row in reversed(rows)}
    for row, own in zip(rows, cells, strict=True):
        own += [len(row["seeds"]), row["mean"], row["deviation"], *_interval_cells(row)]
    names = (row["dataset"] if row["protocol"] == usual[row["dataset"]] else row["name"] for row in rows)
    note = protocol_note(zip(names, (row["protocol"] for row in rows), strict=True))
    header += ["Seeds", "Mean", "SD over seeds", "95% low", "95% high", "Covers"]
    return marked(Table("scores", f"Test {metric}", header, cells, note), [row["still_improving"] for row in rows])


def _attention(rows: list[dict[str, Any]]) -> Table:
    header, cells = _about(rows, "name")
    for row, own in zip(rows, cells, strict=True):
        own += [row["domain"], *("right" if row[key] else "wrong" for key in ("alone_right", "merged_right"))]
        own += [row["cases"], row["attention"]]
    header += ["Domain", "Backbone alone", "Backbone, merged", "Cases", "Attention across domains"]
    note = "A case is right if its target is within the metric's cut-off. Cases are pooled over seeds."
    return Table("attention", "Attention across domains, by right and wrong cases", header, cells, note)


def comparison_tables(found: dict[str, Any]) -> list[Table]:
    metric = ", ".join(dict.fromkeys(row["metric"] for row in found["variants"]))
    tables = [_scores(found["variants"], metric)]
    for key, title in _DIFFERENCES.items():
        columns = ["name", "baseline", *(["group"] if title else [])]
        tables += [_differences(key, f"Differences in {metric}{title}", found[key], *columns)] if found[key] else []
    if rows := found["transfer"]:
        lead = "Merged minus alone, on one domain's cases. A difference below zero is negative transfer. "
        columns = ["name", "domain", "group", "alone", "merged"]
        tables.append(_differences("transfer", f"Transfer between domains, in {metric}", rows, *columns, lead=lead))
    if rows := found["attention"]:
        tables.append(_attention(rows))
    if refused := [list(row.values()) for row in found["not_compared"]]:
        tables.append(Table("not_compared", "Not compared", ["Data set", "Variant", "Why"], refused))
    return tables


def _by_protocol(result: dict[str, Any]) -> dict[str, dict[str, float]]:
    rows = {protocol_name(report["protocol"]): report["test"] for report in result.get("protocols", [])}
    others = {"test_cosine": "cosine matching", "test_sinkhorn": "Sinkhorn matching", "test_last_round": "last round"}
    others["test_click_rate"] = "click rate alone"
    others.pop(f"test_{result.get('protocol', {}).get('matching')}", None)  # Those are the main scores.
    own = protocol_name(result["protocol"]) if "protocol" in result else "this site"
    further = {f"{own}, {title}": result[key] for key, title in others.items() if key in result}
    if "test_accuracy" in result:
        further["accuracy"] = result["test_accuracy"]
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


def overview_tables(arms: Sequence[Arm]) -> Iterator[Table]:
    """For each task that has one: all that tells its methods apart, side by side."""
    for name in dict.fromkeys(arm.runs[0].task.name for arm in arms):
        own = [arm for arm in arms if arm.runs[0].task.name == name]
        found = [[run.task.overview(run) for run in arm.runs] for arm in own]
        if columns := list(found[0][0]):
            rows = [
                [arm.dataset, arm.name, *(_mean([seed[column] for seed in seeds]) for column in columns)]
                for arm, seeds in zip(own, found, strict=True)
            ]
            note = f"Means over seeds. {own[0].runs[0].task.overview_note}"
            yield Table(
                "overview", "All test scores, and the bytes sent", ["Data set", "Variant", *columns], rows, note
            )


def _mean(values: Sequence[Any]) -> float | None:
    return None if None in values else float(np.mean(values))


def runs_table(arms: Sequence[Arm]) -> Table:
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


def cost_table(arms: Sequence[Arm]) -> Table:
    rows = []
    for arm in arms:
        memory, size = (
            max(run.result.get("peak_memory_mb") or 0 for run in arm.runs),
            arm.runs[0].result.get("parameters"),
        )
        seconds = round(arm.seconds()) if arm.seconds() >= 1 else Cell("<1")
        threads = arm.runs[0].result.get("threads")
        rows.append([arm.dataset, arm.name, seconds, threads, round(memory) or None, size or None])
    header = ["Data set", "Variant", "Training, s", "Threads", "Peak MB", "Parameters"]
    if all("bytes_up" in entry for arm in arms for entry in arm.runs[0].result["history"]):
        header += ["Sent, MB", "Received, MB"]
        for arm, row in zip(arms, rows, strict=True):
            row += [
                sum(entry[key] for entry in arm.runs[0].result["history"]) / 1e6 for key in ("bytes_up", "bytes_down")
            ]
    return Table(
        "cost",
        "Cost of one run",
        header,
        rows,
        "Training time leaves out loading, validation, tuning, the blend and any refit.",
    )


def sweep_table(sweeps: dict[str, Sweep], found: dict[str, Any]) -> Table:
    rows = [row for row in found["variants"] if row["name"] in sweeps]
    header, cells = _about(rows, "name")
    for row, own in zip(rows, cells, strict=True):
        own += [row["valid"], row["mean"], row["deviation"], *_interval_cells(row)]
    header += ["Validation", "Test", "SD over seeds", "95% low", "95% high", "Covers"]
    note = "Choose a value by its validation score, which is that of the runs' valid_metric, and not by its test score."
    return Table("sweeps", "Sweeps", header, cells, note)

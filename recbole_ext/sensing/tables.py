"""A sensing run's scores as tables for the terminal."""

from typing import Any

from recbole_ext.display import Table
from recbole_ext.errors import some


def _cell(score: float | None) -> str | None:
    return None if score is None else f"{score:.2f}"


def _about(protocol: dict[str, Any]) -> str:
    shown = {key: some(value, 99) if isinstance(value, list) else value for key, value in protocol.items()}
    return "; ".join(f"{key}: {value}" for key, value in shown.items() if key != "mode")


def added_table(records: dict[str, dict[str, Any]]) -> Table:
    """The clients from `recx personalize`, by name."""
    header = ["Client", "training samples", "held out", "before", "after"]
    rows = [
        [name, one["counts"]["train_targets"], one["counts"]["test_cases"], _cell(one["before"]), _cell(one["after"])]
        for name, one in records.items()
    ]
    note = f"Before: {next(iter(records.values()))['baseline'] or 'this run holds no model to compare with'}."
    return Table("added_clients", "Added clients, on their held-out samples (macro-F1 x 100)", header, rows, note)


def _by_client(report: dict[str, Any], names: list[str]) -> Table:
    rows = [[client, *(_cell(own.get(name)) for name in names)] for client, own in report["test_by_client"].items()]
    return Table("test_by_client", "", ["Client", *names], rows)


def tables(report: dict[str, Any], part: str) -> list[Table]:
    names = [score for score in report[part] if score != "mean"]
    titles = {
        part: "The round kept",
        f"{part}_deviation": "  standard deviation over clients",
        f"{part}_cosine": "  with cosine matching, as in `recx predict`",
        f"{part}_last_round": "The last round",
    }
    rows = [[title, *(_cell(report[key][s]) for s in names)] for key, title in titles.items() if key in report]
    found = [Table(part, _about(report.get("protocol", {})), [f"{part.title()} (macro-F1 x 100)", *names], rows)]
    if "on" in report.get("protocol", {}):
        found.append(_by_client(report, names))
    if "added_clients" in report:
        found.append(added_table(report["added_clients"]))
    return found

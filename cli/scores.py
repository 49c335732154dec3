"""Scores as a table, each beside its protocol."""

from typing import Any

from .terminal import print_line, print_table


def describe(protocol: dict[str, Any]) -> str:
    if protocol.get("sampler") == "distinct":
        return f"{protocol['mode']}, distinct unseen negatives"
    rules = ", RecBole's rules" if protocol.get("sampler") else ""
    return f"{protocol['mode']}{rules}, seen items {'masked' if protocol['mask_seen'] else 'kept'}"


def print_scores(reports: list[dict[str, Any]]) -> None:
    """`reports` have `protocol` and `test`."""
    names = list(dict.fromkeys(name for report in reports for name in report["test"]))
    if not names:
        print_line("There are no test cases.")
        return
    rows = [[describe(report["protocol"]), *(report["test"].get(name, "-") for name in names)] for report in reports]
    protocol = reports[0]["protocol"]
    ties = f", tie_order {protocol['tie_order']}" if "tie_order" in protocol else ""
    print_table([f"Test ({protocol['split']}{ties})", *names], rows)

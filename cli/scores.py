"""Scores as a table, each beside its protocol."""

from typing import Any

from recbole_ext.display import protocol_name

from .terminal import print_line, print_table

_IN_EACH_ROW = ("split", "mode", "mask_seen", "sampler", "eval_seed", "cases_with_fewer_negatives")


def print_scores(reports: list[dict[str, Any]], part: str = "test") -> None:
    """`reports` have `protocol` and the key `part`."""
    names = list(dict.fromkeys(name for report in reports for name in report[part]))
    if not names:
        print_line("There are no test cases.")
        return
    rows = [[protocol_name(report["protocol"]), *(report[part].get(name, "-") for name in names)] for report in reports]
    protocol = reports[0]["protocol"]
    unusual = [f"{key} {value}" for key, value in protocol.items() if key not in _IN_EACH_ROW]
    print_table([f"{part.title()} ({', '.join([protocol['split'], *unusual])})", *names], rows)
    if groups := reports[0].get(f"{part}_by_domain"):
        cases = sum(group["cases"] for group in groups.values())
        means = [(f"({kind} mean)", reports[0][f"{part}_{kind}"] | {"cases": cases}) for kind in ("macro", "micro")]
        print_line()
        print_table(
            [f"By domain ({protocol_name(protocol)})", "cases", *names],
            [[title, *(row.get(name, "-") for name in ["cases", *names])] for title, row in [*groups.items(), *means]],
        )


def print_clicks(report: dict[str, Any], part: str = "test") -> None:
    if "sites" in report:  # The server has no users to resample.
        print_table([f"{part.title()} (logged labels)", *report[part]], [["All sites", *report[part].values()]])
        return
    names, spans, protocol = list(report[part]), report[f"{part}_intervals"], report["protocol"]

    def span(name: str) -> str:
        return "{:.4f} to {:.4f}".format(*spans[name]) if name in spans else "-"

    past = "with" if protocol["past_labels"] else "without"
    print_table(
        [f"{part.title()} ({protocol['split']}, logged labels)", *names],
        [
            [f"This model, {past} past labels", *report[part].values()],
            ["  95% interval over users", *map(span, names)],
            ["Each user's click rate in training", *report[f"{part}_click_rate"].values()],
            ["  95% interval of model minus click rate", *(span(f"{name}_minus_click_rate") for name in names)],
        ],
    )


def print_classes(report: dict[str, Any], part: str = "test") -> None:
    names = [name for name in report[part] if name != "mean"]
    titles = {
        part: "The round kept",
        f"{part}_deviation": "  deviation over clients",
        f"{part}_cosine": "  with cosine matching, as in `recx predict`",
        f"{part}_last_round": "The last round",
    }
    protocol = ((key, value) for key, value in report["protocol"].items() if key != "mode")
    print_line("; ".join(f"{key}: {', '.join(v) if isinstance(v, list) else v}" for key, v in protocol) + "\n")
    print_table(
        [f"{part.title()} (macro-F1 x 100)", *names],
        [[title, *(f"{report[key][name]:.2f}" for name in names)] for key, title in titles.items() if key in report],
    )

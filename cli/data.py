"""`recx data` and `embed`."""

from pathlib import Path
from typing import Any

import click

from recbole_ext.display import counted

from . import options
from .terminal import TerminalProgress, print_json, print_line, print_table


@click.group()
def data() -> None:
    """List and inspect data sets."""


@data.command("list")
@options.data_path
@options.as_json
def list_(data_path: str | None, as_json: bool) -> None:
    """The data sets on disk, built in, or in the catalogue."""
    from recbole_ext.config.settings import data_folder
    from recbole_ext.next_item.statistics import listing

    rows = listing(data_folder(data_path))
    if as_json:
        print_json(rows)
    else:
        print_table(["Data set", "Status", "What it is"], [(r["name"], r["status"], r["summary"] or "") for r in rows])


@data.command()
@click.argument("dataset")
@click.option("--user", metavar="ID", help="Also list this user's items, in the order used for training.")
@click.option("--spectrum", is_flag=True, help="Also look for cycles, by position and by clock time.")
@options.settings(options.offline)
@options.as_json
def show(user: str | None, spectrum: bool, as_json: bool, **flags: Any) -> None:
    """Counts, history lengths, tied times, domains and text, after the settings' filters and split.

    --spectrum gives the power at several periods, in events and in days. `items` asks whether users return to similar
    items, and `activity` whether they are active. A period is a cycle if its power exceeds that of nearby periods by a
    quarter, with a margin of three standard errors.
    """
    from recbole_ext.config.settings import layered
    from recbole_ext.data.catalogue import has_events, named_folder
    from recbole_ext.next_item.statistics import describe
    from recbole_ext.next_item.task import NextItemTask
    from recbole_ext.sensing.data.loading import describe_samples
    from recbole_ext.sensing.task import SensingTask

    progress, layers = TerminalProgress(), options.layers(**flags)
    if has_events(named_folder(layers, progress)):
        settings = layered(layers, NextItemTask().schema(), progress)
        report, show = describe(settings, user, spectrum, progress), _print
    elif user is not None or spectrum:
        raise click.UsageError("--user and --spectrum go with interaction logs, not with windows or images.")
    else:
        settings = layered(layers, SensingTask().schema(), progress)
        report, show = describe_samples(settings, progress), _print_samples
    print_json(report) if as_json else show(report)


def _print_samples(report: dict[str, Any]) -> None:
    facts = {name.replace("_", " "): count for name, count in report["counts"].items()}
    facts |= {"shape": " x ".join(map(str, report["shape"])), "clients by": report["partition"]}
    print_table([report["dataset"], report["path"]], facts.items())
    print_line()
    print_table(["Class", "samples"], report["classes"].items())
    print_line()
    print_table(["Client", "train", "valid", "test"], [(name, *n.values()) for name, n in report["clients"].items()])


def _print(report: dict[str, Any]) -> None:
    ties, text = report["tied_timestamps"], report["text"]
    tied = f"{ties['share']:.1%} of consecutive events" if ties else "no timestamps"
    if ties and ties["share"] and report["tie_order"] == "basket":
        tied += "; they form baskets"
    elif ties and ties["share"]:
        tied += f"; {ties['ascending_item_id']:.1%} of those ascend by item id (tie_order: {report['tie_order']})"
    facts = {name.replace("_", " "): count for name, count in report["counts"].items()} | {
        "split": report["split"],
        "history length": ", ".join(f"{name} {value:,}" for name, value in report["lengths"].items()),
        "tied timestamps": tied,
        "item text": f"{text['coverage']:.1%} of items, from {', '.join(text['fields'])}" if text["fields"] else "none",
    }
    facts |= {key: report[key] for key in ("credit", "terms") if key in report}
    print_table([report["dataset"], report["path"]], facts.items())
    print_line("\n".join(["", report["repeats"]["advice"], *report["notes"]]))
    if report["domains"]:
        print_line()
        rows = [(domain, *counts.values()) for domain, counts in report["domains"].items()]
        print_table(["Domain", "users", "items", "interactions"], rows)
    if "spectrum" in report:
        _print_spectrum(report["spectrum"])
    if "sequence" in report:
        print_line("\nSequence: " + " ".join(report["sequence"]))


def _print_spectrum(spectrum: dict[str, Any]) -> None:
    rows = [(f"{row['period_events']} events", "items", row["items"]) for row in spectrum["by_position"]]
    for signal in ("items", "activity"):
        rows += [(counted(row["period_days"], "days"), signal, row[signal]) for row in spectrum["by_clock"] or ()]
    print_line()
    cells = [(*row, peak["power"], peak["contrast"], "a cycle" if peak["cycle"] else "") for *row, peak in rows if peak]
    print_table(["Period", "Signal", "Power", "Against nearby periods", ""], cells)
    if not any(peak and peak["cycle"] for *_, peak in rows):
        print_line("No cycle stands out at these periods.")


@click.command()
@click.option("--dataset", metavar="NAME", help="See `recx data list`.")
@click.option("--encoder", "text_encoder", metavar="NAME", help="A Hugging Face model or a local folder.")
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE.npz", help="Also save ids and vectors.")
@options.settings(options.offline, options.device)
@options.as_json
def embed(output: Path | None, as_json: bool, **flags: Any) -> None:
    """Encode a data set's item text into the cache. `train` does this itself when it needs to.

    Each vector is cached by the content of its text and of the encoder, in text-1.sqlite in recx's cache folder. That
    file is safe to delete. Downloads follow Hugging Face's own variables, such as HF_HUB_OFFLINE, and not --offline.
    """
    from recbole_ext.config.settings import layered
    from recbole_ext.data.catalogue import locate
    from recbole_ext.data.loading import open_file
    from recbole_ext.next_item.loading import load_dataset
    from recbole_ext.next_item.task import NextItemTask
    from recbole_ext.next_item.text import raw_vectors, write_matrix

    if output and (output.exists() or output.suffix != ".npz"):
        raise click.UsageError("--output takes the name of a new .npz file.")
    progress = TerminalProgress()
    settings = layered(options.layers(**flags), NextItemTask().schema(), progress)
    tokens = load_dataset(settings, progress).item_tokens[1:]
    vectors, report = raw_vectors(open_file(locate(settings, progress), "item", settings), tokens, settings, progress)
    if output:
        write_matrix(output, vectors)
    if as_json:
        print_json({"dataset": settings["dataset"], **report})
    else:
        rows = [(key, ", ".join(value) if isinstance(value, list) else value) for key, value in report.items()]
        print_table([settings["dataset"], ""], rows)

"""`recx study`, `compare`, `tune` and `report`."""

import re
import shlex
from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import ProcessFailed

from . import options
from .lists import check_writable
from .terminal import TerminalProgress, print_json, print_line, print_table, print_tables

_FORMATS = {".md": "markdown", ".csv": "csv", ".tex": "latex"}
_FORMAT_HELP = "The last three print the tables alone.  [default: by --output; else html, or markdown for --table]"


def _shard(_: click.Context, __: click.Parameter, text: str) -> slice:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("should be I/N with I from 1 to N, such as 2/8")
    return slice(int(match[1]) - 1, None, int(match[2]))


@click.command()
@click.argument("name", metavar="NAME|FILE")
@click.option("--output", type=click.Path(path_type=Path), metavar="DIR", help="Its folder. [default: studies/NAME]")
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    default=1,
    help="Runs at a time. They share the cores.  [default: the study's `jobs`, else 1]",
)
@click.option("--shard", default="1/1", callback=_shard, metavar="I/N", help="Run only every Nth run, from the Ith.")
@click.option("--dataset", "datasets", multiple=True, metavar="NAME", help="In place of the study's data sets.")
@click.option("--seed", "seeds", multiple=True, type=int, help="In place of the study's seeds.")
@click.option("--variant", "variants", multiple=True, metavar="NAME", help="Only these variants.")
@options.settings(options.offline, options.device)
@click.option("--dry-run", is_flag=True, help="Check the file, its data and its models, and list the runs.")
@options.as_json
def study(name: str, output: Path | None, jobs: int, shard: slice, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Tune and train variants x data sets x seeds, then compare them and write a report.

    Run it again to go on after an interruption. Try `recx study shortlist --dataset NAME`.
    """
    from recbole_ext.studies.run import Study

    progress, only = TerminalProgress(), {key: flags.pop(key) for key in ("datasets", "seeds", "variants")}
    chosen = Study(name, output, options.layers(**flags), only, shard)
    if dry_run:
        runs = chosen.dry_run(progress)
        rows = [[run["run"], run["folder"], "yes" if run["finished"] else "no"] for run in runs]
        print_json(runs) if as_json else print_table(["Run", "Folder", "Finished"], rows)
        return
    given = click.get_current_context().get_parameter_source("jobs") != click.ParameterSource.DEFAULT
    folder, summary = chosen.run(jobs if given else None, progress)
    if summary.pop("complete"):
        from recbole_ext.files import is_writable
        from recbole_ext.studies.report.reports import RunsReport

        report = RunsReport(folder.path)
        for warning in report.warnings:
            progress.warn(warning)
        page = str(report.write()) if is_writable(folder.path) else None
        summary |= report.comparison | {"report": page, "advice": report.advice}
        if not as_json:
            first = (
                ("paper", "overview", "cost") if folder.advice else ("scores", "overview", "comparisons", "transfer")
            )
            print_tables([table for key in (*first, "not_compared") for table in report.tables() if table.key == key])
            print_line("\n\n".join([f"\nReport: {page or 'see `recx report --output`'}", *report.advice]))
    elif not as_json:
        print_line(f"{summary['unfinished']} runs are not finished. `recx report` shows the others.")
    if as_json:
        print_json(summary)
    if failures := summary["failed"]:
        lines = (f"{title}: {reason}" for title, reason in failures.items())
        raise ProcessFailed("\n  ".join([f"{len(failures)} runs failed. The same command tries them again.", *lines]))


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.metrics
@options.protocol
@click.option("--baseline", metavar="NAME", help="The variant to compare with.  [default: the first]")
@click.option(
    "--format", "form", type=options.choice("table", "markdown", "csv", "latex"), default="table", help="Of the tables."
)
@options.as_json
def compare(
    runs: tuple[Path, ...],
    metric: tuple[str, ...],
    protocol: str | None,
    baseline: str | None,
    form: str,
    as_json: bool,
) -> None:
    """Test runs against the first, or a study's variants against its first, on the same cases.

    Next-item runs have ndcg, recall, hit, mrr, map and precision, at any cut-off. Click runs have auc (by DeLong's
    method), logloss and recalibrated_logloss. Sensing runs have generalization, personalization, unseen_generalization,
    accuracy, and global and unseen_global (by the jackknife).

    With --json, each of the `comparisons` has name, baseline, metric, difference, relative, interval, covers, p_value
    and p_unadjusted. Beside them are variants, by_history_length, by_domain, by_switch, transfer, attention,
    not_compared and warnings.
    """
    from recbole_ext.studies.report.formats import as_text
    from recbole_ext.studies.report.tables import comparison_tables
    from recbole_ext.studies.stats import comparison

    found = comparison.compare(runs, metric, protocol, baseline)
    for warning in found["warnings"]:
        TerminalProgress().warn(warning)
    if as_json:
        print_json(found)
    elif form == "table":
        print_tables(comparison_tables(found))
    else:
        click.echo(as_text(comparison_tables(found), form), nl=False)


@click.command()
@click.option("--model", metavar="NAME", help="See `recx models`.")
@click.option("--dataset", metavar="NAME", help="See `recx data list`.")
@click.option("--trials", type=click.IntRange(min=1), default=20, show_default=True, help="In all, with earlier ones.")
@click.option(
    "--space", type=click.Path(path_type=Path), metavar="FILE", help="A YAML file. [default: the model's own]"
)
@click.option(
    "--output", type=click.Path(path_type=Path), metavar="DIR", help="Its folder. [default: tuning/MODEL-DATASET]"
)
@click.option("--preset", metavar="NAME", help="As in `recx train`.")
@click.option("--seed", type=int, help="For the search and for every trial.")
@options.settings(options.offline, options.device)
@options.as_json
def tune(trials: int, space: Path | None, output: Path | None, as_json: bool, **flags: Any) -> None:
    """Search for settings on validation data, and write the best as a file for --config.

    Run it again to go on. Settings that you give are not searched.

    It uses Optuna's TPE, and prunes a trial that is below the median of earlier ones. The first trial has the current
    settings, and no settings are tried twice, so a small grid is covered completely. A file for --space has entries
    such as `n_layers: [1, 2]` and `learning_rate: {low: 0.0003, high: 0.01, log: true}`.

    The folder has tuning.json, Optuna's journal trials.log, and best.yaml. A search does not go on with other settings,
    another space, changed data or a changed class.
    """
    from recbole_ext.config import yaml_io
    from recbole_ext.studies.tuning import search

    progress = options.strict(TerminalProgress(), layers := options.layers(**flags), flags["files"])
    found = search.tune(layers, output, trials, yaml_io.read_mapping(space) if space else None, progress)
    if as_json:
        print_json(found)
        return
    print_line(f"Best of {len(found['trials'])} trials: validation {found['metric']} {found['best']['valid']:.4f}\n")
    print_table(["Setting", "Value"], [(key, str(value)) for key, value in found["best"]["settings"].items()])
    data_path = ["--data-path", flags["data_path"]] if flags["data_path"] else []
    print_line("\nNext: " + shlex.join(["recx", "train", "--config", found["file"], *data_path]))


@click.command()
@click.argument("folder", metavar="RUN|DIR", type=click.Path(path_type=Path))
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: report.html in the folder]")
@click.option("--format", "form", type=options.choice("html", *_FORMATS.values()), help=_FORMAT_HELP)
@click.option("--table", metavar="NAME", help="Only this table, such as paper, ablation, comparisons or protocols.")
@click.option("--figures", type=click.Path(path_type=Path), metavar="DIR", help="Also write each chart as PDF and PNG.")
@options.metrics
@options.protocol
@options.as_json
def report(
    folder: Path,
    output: Path | None,
    form: str | None,
    table: str | None,
    figures: Path | None,
    metric: tuple[str, ...],
    protocol: str | None,
    as_json: bool,
) -> None:
    """Write one self-contained page for a run, a study or a search; or print its tables.

    A study's tables are paper, ablation, scores, comparisons, by_history_length, by_domain, by_switch, transfer,
    attention, overview, sweeps, tuning, protocols, runs and cost. A search has best and trials.

    The page has no scripts, and no ids of users or items, but it names sensing clients. LaTeX tables need no package,
    so a character that pdfLaTeX cannot set is written as its code point.
    """
    from recbole_ext.files import write_atomically
    from recbole_ext.studies.report.formats import as_text
    from recbole_ext.studies.report.reports import RunsReport, SearchReport
    from recbole_ext.studies.tuning import search_folder as search

    usual = "markdown" if table and not output else "html"
    form, keys = form or _FORMATS.get(output.suffix.lower() if output else "", usual), [table] if table else []
    if output:
        check_writable(output)
    if search.is_one(folder) and (metric or protocol):
        raise click.UsageError("A search has its own metric and protocol only. Leave out --metric and --protocol.")
    page = SearchReport(folder) if search.is_one(folder) else RunsReport(folder, metric, protocol)
    progress = TerminalProgress()
    for warning in page.warnings:
        progress.warn(warning)
    for row in page.not_compared if table else ():  # Without --table, they have a table of their own.
        progress.warn(f"{row['name']} on {row['dataset']} is not compared. {row['reason']}")
    answer: dict[str, Any] = {}
    if form == "html":
        answer["report"] = str(page.write(output, table))
    elif output:
        write_atomically(output, as_text(page.tables(*keys), form))
        answer["report"] = str(output)
    else:
        answer[form] = as_text(page.tables(*keys), form)
    if figures:
        answer["figures"] = list(map(str, page.write_figures(figures)))
        progress.note(f"Wrote {len(answer['figures']) // 2} charts to {figures}, as PDF and PNG.")
    if as_json:
        print_json(answer)
    elif "report" in answer:
        print_line(f"Report: {answer['report']}")
    else:
        click.echo(answer[form], nl=False)

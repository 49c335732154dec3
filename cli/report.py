from pathlib import Path
from typing import Any

import click

from . import options
from .output import check_writable
from .terminal import TerminalProgress, print_json, print_line

_FORMATS = {".md": "markdown", ".csv": "csv", ".tex": "latex"}
_FORMAT_HELP = "The last three print the tables alone.  [default: by --output; else html, or markdown for --table]"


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
    """Write one self-contained page for a run, a study or a search; or print its tables."""
    from recbole_ext.files import DIGESTS, write_atomically
    from recbole_ext.runs.integrity import CHECKPOINT, DERIVED, ORIGINALS
    from recbole_ext.studies import search_folder as search
    from recbole_ext.studies.runs_report import RunsReport
    from recbole_ext.studies.search_report import SearchReport
    from recbole_ext.studies.tables import as_text

    usual = "markdown" if table and not output else "html"
    form, keys = form or _FORMATS.get(output.suffix.lower() if output else "", usual), [table] if table else []
    own = (*ORIGINALS, CHECKPOINT, *DERIVED, DIGESTS, "study.json", search.RECORD, search.BEST, search.JOURNAL)
    if output and output.exists() and output.name in own:
        raise click.UsageError(f"The report would replace {output}. Give --output another name.")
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

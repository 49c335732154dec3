from pathlib import Path

import click

from . import options
from .terminal import TerminalProgress, print_json, print_line

_FORMATS = {".md": "markdown", ".csv": "csv", ".tex": "latex"}
_FORMAT_HELP = "The last three print the tables alone.  [default: by --output, else html]"


@click.command()
@click.argument("folder", metavar="RUN|DIR", type=click.Path(path_type=Path))
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: report.html in the folder]")
@click.option("--format", "form", type=options.choice("html", *_FORMATS.values()), help=_FORMAT_HELP)
@click.option("--table", metavar="NAME", help="Only this table, such as scores, comparisons or protocols.")
@options.as_json
def report(folder: Path, output: Path | None, form: str | None, table: str | None, as_json: bool) -> None:
    """Write one self-contained page for a run or a study."""
    from recbole_ext.files import DIGESTS, write_atomically
    from recbole_ext.runs.integrity import CHECKPOINT, DERIVED, ORIGINALS
    from recbole_ext.studies.report import Report
    from recbole_ext.studies.tables import as_text

    form = form or _FORMATS.get(output.suffix.lower() if output else "", "html")
    if table and form == "html":
        raise click.UsageError("--table goes with --format markdown, csv or latex.")
    if output and output.exists() and output.name in (*ORIGINALS, CHECKPOINT, *DERIVED, DIGESTS, "study.json"):
        raise click.UsageError(f"The report would replace {output}. Give --output another name.")
    page = Report(folder)
    for warning in page.warnings:
        TerminalProgress().warn(warning)
    if form == "html":
        output = page.write(output)
    elif output:
        write_atomically(output, as_text(page.tables(table), form))
    else:
        text = as_text(page.tables(table), form)
        print_json({form: text}) if as_json else click.echo(text, nl=False)
        return
    print_json({"report": str(output)}) if as_json else print_line(f"Report: {output}")

from pathlib import Path

import click

from . import options
from .terminal import TerminalProgress, print_json, print_tables


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.metrics
@options.protocol
@click.option("--baseline", metavar="NAME", help="The variant to compare with.  [default: the first]")
@click.option("--format", "form", type=options.choice("table", "markdown", "csv", "latex"), default="table")
@options.as_json
def compare(
    runs: tuple[Path, ...],
    metric: tuple[str, ...],
    protocol: str | None,
    baseline: str | None,
    form: str,
    as_json: bool,
) -> None:
    """Test runs against the first, or a study's variants against its first, on the same cases."""
    from recbole_ext.studies import comparison
    from recbole_ext.studies.summaries import comparison_tables
    from recbole_ext.studies.tables import as_text

    found = comparison.compare(runs, metric, protocol, baseline)
    for warning in found["warnings"]:
        TerminalProgress().warn(warning)
    if as_json:
        print_json(found)
    elif form == "table":
        print_tables(comparison_tables(found))
    else:
        click.echo(as_text(comparison_tables(found), form), nl=False)

from pathlib import Path

import click

from . import options
from .tables import print_tables
from .terminal import print_json


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--metric", help="Such as ndcg@10, auc or global.  [default: by the first run]")
@click.option("--protocol", help="A column of ranks.csv, such as full_masked or pop100.  [default: the runs' own]")
@click.option("--baseline", metavar="NAME", help="The variant to compare with.  [default: the first]")
@click.option("--format", "form", type=click.Choice(["table", "markdown", "csv", "latex"], False), default="table")
@options.as_json
def compare(
    runs: tuple[Path, ...], metric: str | None, protocol: str | None, baseline: str | None, form: str, as_json: bool
) -> None:
    """Test runs against the first, or a study's variants against its first, on the same cases."""
    from recbole_ext.studies import comparison
    from recbole_ext.studies.summaries import comparison_tables

    found = comparison.compare(runs, metric, protocol, baseline)
    print_json(found) if as_json else print_tables(comparison_tables(found), form)

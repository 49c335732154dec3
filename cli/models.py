import click

from recbole_ext import registry

from . import options
from .terminal import print_json, print_table


@click.command()
@options.as_json
def models(as_json: bool) -> None:
    """List the models. `recx train --dry-run` shows a model's settings."""
    if as_json:
        print_json([{"name": entry.name, "summary": entry.summary} for entry in registry.ALL_MODELS])
    else:
        print_table(["Model", "What it is"], [(entry.name, entry.summary) for entry in registry.ALL_MODELS])

"""A study's tables, in any of their forms."""

from collections.abc import Sequence

import click

from recbole_ext.studies.tables import Table, as_text

from .terminal import print_line, print_table


def print_tables(tables: Sequence[Table], form: str = "table") -> None:
    if form != "table":
        click.echo(as_text(tables, form), nl=False)
        return
    for index, table in enumerate(tables):
        print_line("\n" * bool(index) + table.title)
        print_table(table.header, table.cells())
        if table.note:
            print_line(table.note)

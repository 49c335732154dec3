from pathlib import Path
from typing import Any

import click

from . import options
from .terminal import TerminalProgress, print_json, print_table


@click.command()
@click.option("--dataset", metavar="NAME", help="See `recx data list`.")
@click.option("--encoder", "text_encoder", metavar="NAME", help="A Hugging Face model or a local folder.")
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE.npz", help="Also save ids and vectors.")
@options.settings(options.offline, options.device)
@options.as_json
def embed(output: Path | None, as_json: bool, **flags: Any) -> None:
    """Encode a data set's item text into the cache. `train` does this itself when it needs to."""
    from recbole_ext.config.schema import task_schema
    from recbole_ext.config.settings import resolve
    from recbole_ext.data.loading import open_file
    from recbole_ext.data.locate import locate
    from recbole_ext.next_item.loading import load_dataset
    from recbole_ext.next_item.text.vectors import raw_vectors, write_matrix
    from recbole_ext.tasks import task_named

    if output and (output.exists() or output.suffix != ".npz"):
        raise click.UsageError("--output takes the name of a new .npz file.")
    progress = TerminalProgress()
    settings = resolve(options.layers(**flags), progress, task_schema(task_named("next_item")))
    tokens = load_dataset(settings, progress).item_tokens[1:]
    vectors, report = raw_vectors(open_file(locate(settings, progress), "item", settings), tokens, settings, progress)
    if output:
        write_matrix(output, vectors)
    if as_json:
        print_json({"dataset": settings["dataset"], **report})
    else:
        rows = [(key, ", ".join(value) if isinstance(value, list) else value) for key, value in report.items()]
        print_table([settings["dataset"], ""], rows)

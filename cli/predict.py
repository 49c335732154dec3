from pathlib import Path

import click

from recbole_ext.errors import InputError

from . import options
from .rows import print_rows
from .terminal import TerminalProgress


@click.command()
@options.run_folder
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--user", metavar="COLUMN", help="Columns with usual names are found without these flags.")
@click.option("--item", metavar="COLUMN")
@options.encoding
@options.row_format
@options.device
@options.as_json
def predict(
    run: Path,
    file: Path,
    user: str | None,
    item: str | None,
    encoding: str | None,
    form: str,
    device: str | None,
    as_json: bool,
) -> None:
    """Give a federated run's click probability for each user and item in a table."""
    from recbole_ext.data.converters.pairs import read_pairs
    from recbole_ext.serving.clicks import ClickPredictor
    from recbole_ext.serving.loading import load

    progress = TerminalProgress()
    predictor = load(run, device=device or "auto", progress=progress)
    if not isinstance(predictor, ClickPredictor):
        raise InputError(f"{run} ranks items, and gives no click probabilities. Use `recx recommend`.")
    pairs = read_pairs(file, options.given(user=user, item=item), encoding or "utf-8", progress)
    probabilities = predictor.predict([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    rows = ((*pair, round(probability, 6)) for pair, probability in zip(pairs, probabilities, strict=True))
    print_rows(("user", "item", "probability"), rows, "json" if as_json else form)

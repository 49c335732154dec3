"""`recx predict` and `personalize`, for federated runs."""

from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import Unsupported
from recbole_ext.user_models import importing

from . import options
from .terminal import TerminalProgress, print_json, print_line, print_rows, print_tables

sensor_table_options = options.together(
    click.option("--time", metavar="COLUMN", help="A sensor table's times.  [default: as in the training data]"),
    click.option("--subject", metavar="COLUMN", help="A sensor table's wearers.  [default: as in the training data]"),
    click.option("--columns", metavar="A,B,C", help="The columns of a sensor table with no header."),
    click.option("--time-format", help="As in `recx convert`.  [default: as in the training data]"),
    click.option("--rate", type=float, metavar="HZ", help="The rows a second of a sensor table with no times."),
    click.option("--where", multiple=True, metavar="CONDITION", help="Read only these sensor rows. '' reads all."),
    click.option("--skip-bad-rows", is_flag=True, help="Count and drop a sensor table's malformed rows."),
)


def table_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Those of the flags that were used, as a `Classifier` takes them."""
    header = [name.strip() for name in flags["columns"].split(",")] if flags["columns"] else None
    flags = flags | {"columns": header}
    return {key: value for key, value in flags.items() if value is not False and value not in (None, ())}


@click.command()
@options.run_folder
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--user", metavar="COLUMN", help="Columns with usual names are found without these flags.")
@click.option("--item", metavar="COLUMN", help="In a click run: the column of items.")
@click.option("--client", metavar="NAME", help="In a sensing run: this client's model, not the global one.")
@sensor_table_options
@options.encoding
@options.row_format
@options.trusted_model
@options.device
@options.as_json
def predict(
    run: Path, file: Path, client: str | None, form: str, device: str | None, as_json: bool, **layout: Any
) -> None:
    """Give a federated run's answers: click probabilities, or labels of windows or images.

    FILE is a table of users and items; or a sensor table, an image, a folder of images, or an .npz or .npy file.

    A sensor table is read as the training data was, resampled to its rate, and cut into windows that do not overlap. It
    needs no labels. There is a warning if a sensor's root mean square is more than three times outside the range of the
    training samples. That finds g in place of m/s² when the readings include gravity, but it can miss other changes of
    unit.
    """
    from recbole_ext.api import load
    from recbole_ext.ctr.predictor import ClickPredictor
    from recbole_ext.next_item.service.recommender import Recommender
    from recbole_ext.serving.request_files import read_pairs

    progress, form = TerminalProgress(), "json" if as_json else form
    encoding, model = layout.pop("encoding"), layout.pop("model")
    columns = options.given(user=layout.pop("user"), item=layout.pop("item"))
    table_options = table_keywords(layout)
    predictor = load(run, device=device or "auto", model=model, progress=progress)
    if isinstance(predictor, Recommender):
        raise Unsupported(f"{run} ranks items, and gives no click probabilities. Use `recx recommend`.")
    if not isinstance(predictor, ClickPredictor):
        if any(columns.values()):
            raise click.UsageError("--user and --item go with a click run. For a client's model, use --client.")
        answers = predictor.predict_file(file, client, encoding, **table_options)
        labelled = ((name, answer.label, round(answer.probability, 4)) for name, answer in answers)
        print_rows(("sample", "label", "probability"), labelled, form)
        return
    if client or file.is_dir():
        raise click.UsageError("A click run takes one table of users and items, and no --client.")
    if table_options:
        raise click.UsageError(f"--{next(iter(table_options)).replace('_', '-')} goes with a sensing run.")
    predictor.encoding = encoding
    pairs = read_pairs(file, columns, predictor.reading())
    probabilities = predictor.predict([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    rows = ((*pair, round(probability, 6)) for pair, probability in zip(pairs, probabilities, strict=True))
    print_rows(("user", "item", "probability"), rows, form)


@click.command()
@options.run_folder
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--client", required=True, metavar="NAME", help="The new client's name.")
@click.option("--output", required=True, metavar="RUN", help="A new folder, for the run with this client added.")
@click.option("--epochs", type=int, metavar="N", help="Passes over the recording's training samples.")
@click.option("--learning-rate", type=float, metavar="RATE", help="By default it follows from the run's.")
@click.option("--unknown", type=options.choice("error", "skip"), help="For labels that the run does not know.")
@click.option("--label", metavar="COLUMN", help="A sensor table's labels.  [default: as in the training data]")
@sensor_table_options
@options.encoding
@options.trusted_model
@options.device
@options.as_json
def personalize(
    run: Path, file: Path, client: str, output: str, device: str | None, as_json: bool, **flags: Any
) -> None:
    """Add a new wearer to a finished sensing run, from a short labelled recording. RUN is not changed.

    FILE is a sensor table, an .npz file with x, y and classes, or a folder with a folder of images for each class.

    The last 30% of each class are held out for the scores `before` and `after`. At least two classes need three samples
    each. The client trains for 50 epochs with its strategy's own loss, and uploads nothing. It starts from the global
    model, at a tenth of the run's learning rate. Where there is none, it starts from the shared part, at the run's
    rate. Under FedRidge it solves its regression in one step. The client keeps the global model if that is better, and
    `kept` says which it has.

    The new run cannot be resumed. A privacy guarantee does not cover the new client's model or samples.
    """
    from recbole_ext.api import load
    from recbole_ext.runs.folder import Run
    from recbole_ext.sensing.inference.classifier import Classifier
    from recbole_ext.sensing.task import added_table
    from recbole_ext.tasks import task_of

    importing.trust(flags.pop("model"))
    model = Run.open(run).settings()["model"]
    if task_of(model).name != "sensing":
        raise Unsupported(f"{run} is a run of {model}. Only a run that labels windows or images can be personalized.")
    classifier = load(run, device=device or "auto", progress=TerminalProgress())
    assert isinstance(classifier, Classifier)
    record = classifier.personalize(file, client, output, **table_keywords(flags))
    if as_json:
        print_json(record)
        return
    print_line(f"{model} with the new client {client}: {output}")
    if record["epochs"]:
        print_line(f"Trained for {record['epochs']} epochs at the learning rate {record['learning_rate']:g}.")
    print_line(
        f"The client has the {record['kept']} model, which scores {record['after']:.2f} on its held-out samples.\n"
    )
    print_tables([added_table({client: record})])

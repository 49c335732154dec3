from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import InputError

from . import options
from .predict import sensor_table_options, table_keywords
from .terminal import TerminalProgress, print_json, print_line, print_tables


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
@options.device
@options.as_json
def personalize(
    run: Path, file: Path, client: str, output: str, device: str | None, as_json: bool, **flags: Any
) -> None:
    """Add a new wearer to a finished sensing run, from a short labelled recording. RUN is not changed.

    FILE is a sensor table, an .npz file with x, y and classes, or a folder with a folder of images for each class.
    """
    from recbole_ext.runs.api import load
    from recbole_ext.runs.folder import Run
    from recbole_ext.sensing.classifier import Classifier
    from recbole_ext.sensing.tables import added_table
    from recbole_ext.tasks import task_of

    model = Run.open(run).settings()["model"]
    if task_of(model).name != "sensing":
        raise InputError(f"{run} is a run of {model}. Only a run that labels windows or images can be personalized.")
    classifier = load(run, device=device or "auto", progress=TerminalProgress())
    assert isinstance(classifier, Classifier)
    record = classifier.personalize(file, client, output, **table_keywords(flags))
    if as_json:
        print_json(record)
        return
    print_line(f"{model} with the new client {client}: {output}")
    print_line(f"Trained for {record['epochs']} epochs at the learning rate {record['learning_rate']:g}.\n")
    print_tables([added_table({client: record})])

from pathlib import Path
from typing import Any

import click

from . import options
from .terminal import TerminalProgress, print_json, print_tables


@click.command()
@options.run_folder
@click.option("--mode", metavar="full|uni100|pop100", help="What each target is ranked against.")
@click.option("--mask-seen/--keep-seen", default=None, help="Whether a user's earlier items are ranked.")
@click.option("--valid", is_flag=True, help="Score the validation cases instead.")
@click.option("--on", metavar="DATASET", help="Score on new data: a log's later events, or new recordings.")
@options.data_path
@options.rules
@options.assignments
@options.trusted_model
@options.device
@options.as_json
def evaluate(
    run: Path,
    mode: str | None,
    valid: bool,
    on: str | None,
    model: str | None,
    device: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Score a run's best weights on its test cases, or on new data. What is not given is as in the run."""
    if flags["data_path"] and on is None:
        raise click.UsageError("--data-path says where the data set of --on is. A run has its own test cases.")
    from recbole_ext.runs.api import load

    opened = load(run, device=device or "auto", model=model, progress=TerminalProgress())
    if opened.task.federated and any(flags[key] for key in ("only", "exclude", "where", "item_file")):
        raise click.UsageError("Rules go with a next-item run, whose scores are those of lists.")
    rules = options.take_rules(opened, flags)
    report = opened.evaluate(*options.layers(**flags, eval_args=mode and {"mode": mode}), valid=valid, on=on, **rules)
    print_json(report) if as_json else print_tables(opened.task.tables(report, "valid" if valid else "test"))

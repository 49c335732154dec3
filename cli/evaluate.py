from pathlib import Path

import click

from . import options
from .terminal import TerminalProgress, print_json, print_tables


@click.command()
@options.run_folder
@click.option("--mode", metavar="full|uni100|pop100", help="What each target is ranked against.")
@click.option("--mask-seen/--keep-seen", default=None, help="Whether a user's earlier items are ranked.")
@click.option("--valid", is_flag=True, help="Score the validation cases instead.")
@options.assignments
@options.trusted_model
@options.device
@options.as_json
def evaluate(
    run: Path,
    mode: str | None,
    mask_seen: bool | None,
    valid: bool,
    assignments: tuple[str, ...],
    model: str | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Score a run's best weights on its test cases. What is not given is as in the run."""
    from recbole_ext.config.settings import user_layers
    from recbole_ext.runs.api import load

    flags = options.given(mask_seen=mask_seen, eval_args=mode and {"mode": mode})
    layers = [*user_layers(assignments=assignments), flags]
    opened = load(run, device=device or "auto", model=model, progress=TerminalProgress())
    report = opened.evaluate(*layers, valid=valid)
    print_json(report) if as_json else print_tables(opened.task.tables(report, "valid" if valid else "test"))

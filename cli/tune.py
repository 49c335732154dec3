import shlex
from pathlib import Path
from typing import Any

import click

from . import options
from .terminal import TerminalProgress, print_json, print_line, print_table


@click.command()
@click.option("--model", metavar="NAME", help="See `recx models`.")
@click.option("--dataset", metavar="NAME", help="See `recx data list`.")
@click.option("--trials", type=click.IntRange(min=1), default=20, show_default=True, help="In all, with earlier ones.")
@click.option("--space", type=click.Path(path_type=Path), metavar="FILE", help="[default: the model's own]")
@click.option("--output", type=click.Path(path_type=Path), metavar="DIR", help="[default: tuning/MODEL-DATASET]")
@click.option("--preset", metavar="NAME")
@click.option("--seed", type=int)
@options.settings(options.offline, options.device)
@options.as_json
def tune(trials: int, space: Path | None, output: Path | None, as_json: bool, **flags: Any) -> None:
    """Search for settings on validation data, and write the best as a file for --config.

    Run it again to go on. Settings that you give are not searched.
    """
    from recbole_ext.config import yaml_io
    from recbole_ext.studies import tuning

    found = tuning.tune(
        options.layers(**flags), output, trials, yaml_io.read_mapping(space) if space else None, TerminalProgress()
    )
    if as_json:
        print_json(found)
        return
    print_line(f"Best of {len(found['trials'])} trials: validation {found['metric']} {found['best']['valid']:.4f}\n")
    print_table(["Setting", "Value"], [(key, str(value)) for key, value in found["best"]["settings"].items()])
    data_path = ["--data-path", flags["data_path"]] if flags["data_path"] else []
    print_line("\nNext: " + shlex.join(["recx", "train", "--config", found["file"], *data_path]))

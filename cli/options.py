"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def choice(*names: str) -> click.ParamType:
    return click.Choice(names, case_sensitive=False)


def _encoding(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    from recbole_ext.data.settings import known_encoding

    try:
        return name and known_encoding(name)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


encoding = click.option("--encoding", callback=_encoding, help="Such as cp1252 or utf-16.  [default: utf-8]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value and nothing else.")
assignments = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting, such as eval_args.mode=pop100."
)
config_files = click.option(
    "--config", "files", multiple=True, metavar="FILE", help="A YAML file of settings. Later ones win."
)
data_path = click.option(
    "--data-path", metavar="DIR", help="The folder of data sets.  [default: RECX_DATA_PATH, else ./dataset_atomic]"
)
device = click.option("--device", type=choice("auto", "cpu", "cuda", "mps"))
offline = click.option("--offline", is_flag=True, default=None, help="Never download a data set.")
ignore_unknown_keys = click.option(
    "--ignore-unknown-keys", is_flag=True, default=None, help="Warn of keys that are not settings, and go on."
)
trusted_model = click.option(
    "--model", metavar="MODULE:CLASS", help="Allow importing the run's model, if it is not built in."
)
row_format = click.option("--format", "form", type=choice("table", "csv", "jsonl"), default="table")
run_folder = click.argument("run", type=click.Path(path_type=Path))


def settings(*more: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A decorator that adds --config, --set, the options that go with them, and `more`. `layers` reads their values."""

    def decorate(command: Any) -> Any:
        for option in reversed([config_files, assignments, ignore_unknown_keys, data_path, *more]):
            command = option(command)
        return command

    return decorate


def given(**flags: Any) -> dict[str, Any]:
    """The flags that were used."""
    return {key: value for key, value in flags.items() if value is not None}


def layers(files: tuple[str, ...] = (), assignments: tuple[str, ...] = (), **flags: Any) -> list[Any]:
    """The layers of settings from --config, --set and the other flags. A later layer overrides an earlier one."""
    from recbole_ext.config.settings import user_layers

    return [*user_layers(files, assignments), given(**flags)]

"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from recbole_ext.user_models import importing

from .terminal import TerminalProgress


def choice(*names: str) -> click.ParamType:
    return click.Choice(names, case_sensitive=False)


def together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator that adds these options, in this order."""

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _encoding(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    from recbole_ext.data.settings import known_encoding

    try:
        return name and known_encoding(name)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


encoding = click.option("--encoding", callback=_encoding, help="Such as shift_jis.  [default: utf-8, utf-16 or cp1252]")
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
device = click.option("--device", type=choice("auto", "cpu", "cuda", "mps"), help="auto takes CUDA if it works.")
offline = click.option("--offline", is_flag=True, default=None, help="Never download a data set.")
ignore_unknown_keys = click.option(
    "--ignore-unknown-keys", is_flag=True, default=None, help="Warn of keys that are not settings, and go on."
)
trusted_model = together(
    click.option("--model", metavar="MODULE:CLASS", help="Allow importing the run's model, if it is not built in."),
    click.option(
        "--network",
        metavar="MODULE:CLASS",
        expose_value=False,
        callback=lambda context, option, name: importing.trust(name),
        help="The same for a sensing run's network.",
    ),
)
row_format = click.option(
    "--format", "form", type=choice("table", "csv", "jsonl"), default="table", help="Of the rows."
)
metrics = click.option(
    "--metric", multiple=True, help="Such as ndcg@10, auc or global. Give several with commas, or repeat it."
)
protocol = click.option(
    "--protocol", help="A column of ranks.csv, such as full_masked or pop100.  [default: the runs' own]"
)
run_folder = click.argument("run", type=click.Path(path_type=Path))


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
list_length = click.option("-k", type=click.IntRange(min=1), default=10, show_default=True, help="Items per list.")
keep_seen = click.option(
    "--keep-seen/--mask-seen", default=None, help="Whether lists may hold a user's earlier items.  [default: as scored]"
)
new_items = click.option(
    "--new-items",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Items with text and no interactions, to rank with the others.",
)
rows_output = click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to a .parquet, .csv, .jsonl or .json file."
)
rules = together(  # `take_rules` reads their values.
    click.option("--only", type=_FILE, help="List only these items: one id a line, or a table."),
    click.option("--exclude", type=_FILE, help="Never list these items: one id a line, or a table."),
    click.option("--where", multiple=True, metavar="CONDITION", help="Such as in_stock=true or 'price<20'."),
    click.option("--item-file", type=_FILE, help="A fresh table of item columns, for --where."),
    encoding,
)
shaping = together(  # `take_rules` reads these too.
    click.option("--boost", multiple=True, metavar="CONDITION:FACTOR", help="Multiply the odds of such items."),
    click.option("--reserve", multiple=True, metavar="CONDITION:N", help="Give such items at least N places."),
    click.option("--diversity", type=click.FloatRange(0, 1), default=0.0, help="How strongly to avoid alike items."),
)


RULE_KEYS = "only", "exclude", "where", "boost", "reserve", "diversity"


def take_loading(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes from `flags` what says how to open a run, and returns the keywords for `load`. The encoding stays."""
    taken = {key: flags.pop(key) for key in ("new_items", "model", "device")}
    return given(**taken, encoding=flags["encoding"], progress=TerminalProgress())


def take_rules(opened: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Removes the rules from `flags`, and gives the opened run its item table. Returns the keywords for its methods."""
    chosen = {key: value for key in RULE_KEYS if (value := flags.pop(key, None))}
    table, encoding = flags.pop("item_file"), flags.pop("encoding")
    if table and not chosen.keys() & {"where", "boost", "reserve"}:
        raise click.UsageError("--item-file gives the columns that --where tests, and there is no --where.")
    if encoding:
        opened.encoding = encoding
    if table:
        opened.set_item_table(table)
    return chosen


def settings(*more: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A decorator that adds --config, --set, the options that go with them, and `more`. `layers` reads their values."""
    return together(config_files, assignments, ignore_unknown_keys, data_path, *more)


def given(**flags: Any) -> dict[str, Any]:
    """The flags that were used."""
    return {key: value for key, value in flags.items() if value is not None}


def layers(files: tuple[str, ...] = (), assignments: tuple[str, ...] = (), **flags: Any) -> list[Any]:
    """The layers of settings from --config, --set and the other flags. A later layer overrides an earlier one."""
    from recbole_ext.runs.folder import user_layers

    return [*user_layers(files, assignments), given(**flags)]


def strict(progress: Any, given: list[Any], files: tuple[str, ...]) -> Any:
    """`given` is what `layers` has returned. A progress that refuses what --set or a flag gives to no effect."""
    from recbole_ext.config.settings import Strict

    return Strict(progress, given[len(files) :], given[: len(files)])

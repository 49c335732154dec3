"""`recx convert`. Its help lists the formats, or one format's options."""

import inspect
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from recbole_ext.convert.request import EVENT_FORMATS, FORMATS, GROUPS, IMAGE_SIZE, OVERLAP, WINDOW, Request
from recbole_ext.display import counted
from recbole_ext.errors import InputError, some
from recbole_ext.io.filters import parse_condition
from recbole_ext.io.names import ROLES, flag

from . import options
from .formats import DESCRIPTIONS
from .terminal import TerminalProgress, print_json, print_line

_CHOSEN, _TYPED = "recx.convert.format", "recx.convert.arguments"
_FILE = click.Path(path_type=Path)
_KEPT = options.choice("keep", "first", "last")
_SHARE = click.FloatRange(0, 1, max_open=True)
_TABLES = tuple(name for name in EVENT_FORMATS if name != "sequences")  # The event formats that have columns.
_OWN = "table", "sequences"
_SENSOR_ROLES = ("time", "label")  # Sensor tables have these columns too.
# The options that only some formats take.
_ACCEPTED_BY = {
    ("title", "item_domain", "item_file", "user_file", "valid", "test"): _OWN,
    ("item_key", "user_key", "allow_overlap", "guests", "keep_all_ids"): _OWN,
    (*(role for role in ROLES if role not in _SENSOR_ROLES), "min_rating", "session", "order_by", "keep"): _TABLES,
    ("duplicates", "k_core"): EVENT_FORMATS,
    (*_SENSOR_ROLES, "no_time", "header", "time_format"): (*_TABLES, "sensors"),
    (*GROUPS, "subject_from", "channels", "rate"): ("sensors",),
    ("window", "overlap"): ("sensors", "hhar", "realworld", "hapt", "wisdm"),
    ("where", "encoding"): (*EVENT_FORMATS, "sensors"),
    ("separator",): ("table",),
    ("size",): ("images",),
    ("skip_bad_rows",): (*EVENT_FORMATS, "sensors", "hhar", "realworld", "combined", "images"),
}


class FormatCommand(click.Command):
    """A command whose help depends on its argument `format`."""

    def __init__(self, *args: Any, accepted_by: Mapping[tuple[str, ...], Sequence[str]], **kwargs: Any) -> None:
        """`accepted_by` has the options that only some formats take."""
        super().__init__(*args, **kwargs)
        self._formats = {key: formats for keys, formats in accepted_by.items() for key in keys}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Click shows the help before it processes any argument.
        name = str(self.make_parser(ctx).parse_args(list(args))[0].get("format")).lower()
        ctx.meta[_CHOSEN], ctx.meta[_TYPED] = name if name in FORMATS else None, list(args)
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [ctx.meta.get(_CHOSEN) or "FORMAT", "[OPTIONS]", "SOURCE..."]

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if chosen := ctx.meta.get(_CHOSEN):
            formatter.write_paragraph()
            with formatter.indentation():
                formatter.write_text(inspect.cleandoc(DESCRIPTIONS[chosen]))
                formatter.write_paragraph()
                formatter.write_text("A SOURCE is a file, a folder, or a zip or tar archive.")
            return
        super().format_help_text(ctx, formatter)
        with formatter.section("Formats (`recx convert FORMAT --help` shows a format's options)"):
            formatter.write_dl([(name, DESCRIPTIONS[name].splitlines()[0]) for name in FORMATS])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        chosen = ctx.meta.get(_CHOSEN)
        options = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        shown = [o for o in options if o.name not in self._formats or chosen in self._formats[o.name]]
        with formatter.section("Options" if chosen else "Options of every format"):
            formatter.write_dl([record for option in shown if (record := option.get_help_record(ctx))])


def _origins(columns: dict[str, str]) -> str:
    return ", ".join(f"{role} from {column}" for role, column in columns.items())


def print_plan(plan: dict[str, Any]) -> None:
    if others := plan.get("other_names"):
        print_line("Named otherwise: " + some((f"in {file}, {_origins(names)}" for file, names in others.items()), 3))
    if plan.get("kept"):
        print_line(f"Also kept: {_origins(plan['kept'])}")
    if plan.get("unused"):
        print_line(f"Unused columns: {some(plan['unused'], 20)} (see --keep)")
    if times := plan.get("times"):
        print_line(f"Times: read as {times['read_as']}, from {times['first']} to {times['last']} UTC")
    if plan.get("order_by"):
        print_line(f"Equal times: ordered by {', '.join(plan['order_by'])}")
    if share := plan.get("tied_share"):
        print_line(f"Equal times: {share:.0%} of consecutive events, which form baskets (see --basket and --order-by)")
    if sessions := plan.get("sessions"):
        print_line(f"Sessions: {sessions['rows']:,} rows have no user, and get the id {sessions['prefix']}SESSION")
    if count := plan.get("unclicked"):
        print_line(f"Labels: {count:,} rows have 0. Next-item models leave those out, except with --benchmark")
    if types := plan.get("event_types"):
        print_line(f"Event types: {some((f'{name} ({count:,})' for name, count in types.items()), 10)} (see --where)")
    for side, column in plan.get("joined_on", {}).items():
        print_line(f"{side.title()} file: joined on {column}")


def print_reading(plan: dict[str, Any]) -> None:
    if renamed := [f"{name} from {column}" for name, column in plan["channels"].items() if name != column]:
        print_line(f"  {some(renamed, 20)}")
    if plan["times"]:
        pace = f", with {plan['source_rate']:g} rows a second" if plan["source_rate"] else ""
        print_line(f"Times: read as {plan['times']}{pace} (see --time-format)")
    if plan["unused"]:
        print_line(f"Unused columns: {some(plan['unused'], 20)} (see --channels, --subject, --position and --device)")


def _check_options(context: click.Context) -> None:
    flags = {parameter.name: parameter.opts[0] for parameter in context.command.params}
    for keys, formats in _ACCEPTED_BY.items():
        for key in keys:
            if context.get_parameter_source(key) != ParameterSource.DEFAULT and context.params["format"] not in formats:
                raise click.UsageError(f"{flags[key]} goes with `recx convert {' | '.join(formats)}` only.")
    for key in ("rate", "overlap"):
        if math.isnan(context.params[key] or 0):
            raise click.UsageError(f"{flags[key]} must be a number.")


def _commands_with(option: str | None, choices: Sequence[str]) -> str:
    """The command as it was typed, with each value that would settle the question."""
    typed = ["recx", "convert", *click.get_current_context().meta[_TYPED]]
    return "".join(f"\n  {shlex.join([*typed, option, choice])}" for choice in choices[:4] if option)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if text else ()


def _role_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, role in reversed(ROLES.items()):
        command = click.option(flag(name), metavar="COLUMN", help=role.help)(command)
    return command


@click.command(cls=FormatCommand, accepted_by=_ACCEPTED_BY)
@click.argument("format", type=click.Choice(FORMATS, case_sensitive=False))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=_FILE)
@click.option("--name", required=True, help="The data set's name, for --dataset.")
@click.option("--output", "--data-path", metavar="DIR", help="Writes DIR/NAME/.  [default: the data path]")
@click.option("--plan", type=_FILE, help="Convert as an earlier data set was: its conversion.json, or a run of it.")
@_role_options
@click.option("--session", metavar="COLUMN", help="Stands in for a missing user.  [default: session_id, or --basket]")
@click.option("--guest", "guests", multiple=True, metavar="ID", help="A user id that stands for anyone. Repeatable.")
@click.option("--keep-all-ids", is_flag=True, help="Take NA, guest, (not set) and the like as ordinary ids.")
@click.option("--order-by", multiple=True, metavar="COLUMN", help="Orders events with equal times. Repeatable.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Also write this column. Repeatable.")
@click.option("--no-time", is_flag=True, help="The rows are in order, and have no times.")
@click.option("--columns", "header", metavar="A,B,C", default="", help="The columns of a file with no header.")
@click.option("--time-format", help="s, ms, us, ns, days, excel, dayfirst, monthfirst, or like '%d/%m/%Y %H:%M'.")
@options.encoding
@click.option("--separator", metavar="TEXT", help="Between the events' fields.  [default: one of , ; | :: tab space]")
@click.option("--item-file", type=_FILE, help="A table about items, such as their titles.")
@click.option("--user-file", type=_FILE, help="A table about users.")
@click.option("--item-key", metavar="COLUMN", help="The column of --item-file that has the events' item ids.")
@click.option("--user-key", metavar="COLUMN", help="The column of --user-file that has the events' user ids.")
@click.option("--title", metavar="COLUMN", help="Items' titles: in the item file if there is one, else in the events.")
@click.option("--item-domain", metavar="COLUMN", help="Items' domains, in the item file.")
@click.option("--valid", type=_FILE, help="Your own validation events.")
@click.option("--test", type=_FILE, help="Your own test events. SOURCE is then the training data.")
@click.option("--allow-overlap", is_flag=True, help="Accept held-out rows that are also in an earlier file.")
@click.option("--where", multiple=True, metavar="CONDITION", help="Keep rows that meet all: 'A=x,y', 'A!=x', 'A>0'.")
@click.option("--min-rating", type=float, help="Drop rows rated below this.")
@click.option(
    "--duplicates", type=_KEPT, default="keep", show_default=True, help="Which of a user's events on one item to keep."
)
@click.option(
    "--k-core", type=click.IntRange(min=0), default=0, metavar="K", help="Keep users and items with at least K events."
)
@click.option("--subject", metavar="COLUMN", help="Sensors: who wore it. '' leaves it out, here and in the next two.")
@click.option("--subject-from", type=options.choice("file", "folder"), help="Sensors: whose name is the subject.")
@click.option("--position", metavar="COLUMN", help="Sensors: where it was worn.")
@click.option("--device", metavar="COLUMN", help="Sensors: which device it was.")
@click.option("--channels", metavar="A,B,C", default="", help="Sensors: the columns of readings.")
@click.option("--rate", type=click.FloatRange(1e-5, 1e6), metavar="HZ", help="Sensors: resample.  [default: their own]")
@click.option("--window", type=click.IntRange(2, 2**20), metavar="N", help=f"Samples per window.  [default: {WINDOW}]")
@click.option(
    "--overlap",
    type=_SHARE,
    metavar="SHARE",
    help=f"Overlap of consecutive windows.  [default: {OVERLAP}; hapt and wisdm 0]",
)
@click.option("--size", type=click.IntRange(min=1), metavar="PIXELS", help=f"Image size.  [default: {IMAGE_SIZE}]")
@click.option("--skip-bad-rows", is_flag=True, help="Count and drop malformed rows or images instead of stopping.")
@click.option("--force", is_flag=True, help="Replace a data set of this name.")
@options.as_json
def convert(
    output: str | None, plan: Path | None, header: str, channels: str, no_time: bool, as_json: bool, **given: Any
) -> None:
    """Turn a table, images or a public download into a data set.

    A SOURCE is a file, a folder, or a zip or tar archive. Tables are CSV, TSV, JSON, Parquet or Excel.
    Your own data is a `table` of events, a table of `sensors`, or `images` in one folder for each class.
    """
    from recbole_ext.config.settings import data_folder
    from recbole_ext.convert.plan import repeating
    from recbole_ext.convert.run import convert as run

    _check_options(click.get_current_context())
    columns = options.given(**{role: given.pop(role) for role in (*ROLES, *GROUPS)}) | ({"time": ""} if no_time else {})
    given |= {"columns": columns, "header": _names(header), "channels": _names(channels)}
    given["separator"] = given["separator"] and given["separator"].replace("\\t", "\t")
    given["where"] = tuple(map(parse_condition, given["where"]))
    request = Request(output=data_folder(output), **given)
    try:
        record = run(repeating(request, plan) if plan else request, TerminalProgress())
    except InputError as error:
        error.advice += _commands_with(error.fields.get("flag"), error.fields.get("choices", ()))
        raise
    if as_json:
        print_json(record)
        return
    of_events = request.format in EVENT_FORMATS
    if record["columns"]:
        print_line("Columns: " + ", ".join(f"{role} from {column}" for role, column in record["columns"].items()))
    if record["encodings"]:
        print_line(f"Encoding: {', '.join(record['encodings'])} (see --encoding)")
    print_plan(record.get("plan", {}))
    if "channels" in record:
        print_line(f"Channels: {', '.join(record['channels'])}, at {record['rate']:g} Hz")
    if "reading" in record:
        print_reading(record["reading"])
    side_files = {f"{side.title()} file": summary for side, summary in record.get("side_files", {}).items()}
    for title, summary in {"Events" if of_events else "Sources": record, **side_files}.items():
        print_line(f"{title}: {summary['rows']:,} rows read, {summary['kept']:,} kept")
        for reason, count in summary["dropped"].items():
            print_line(f"  {count:,} dropped: {reason}")
        if summary.get("without_a_row"):
            print_line(f"  {summary['without_a_row']:,} ids in the events have no row here")
    counts = ", ".join(counted(count, key) for key, count in record["counts"].items() if key != "interactions")
    print_line(f"Wrote {request.output / request.name}: {counts}.")
    action = ["train", "--dataset"] if of_events else ["data", "show"]
    command = ["recx", *action, request.name]
    print_line("Next: " + shlex.join(command + (["--data-path", output] if output else [])))

"""The `recx` command group, and the one place where errors become messages."""

import atexit
import gc
import os
import sys
import threading
from typing import Any

import click

from recbole_ext import distributed
from recbole_ext.display import printable
from recbole_ext.errors import InputError, RecxError
from recbole_ext.user_models import importing

from .convert import convert
from .data import data, embed
from .info import doctor, models
from .lists import audience, export, recommend, similar
from .predict import personalize, predict
from .servers import flower, promote, serve
from .studies import compare, report, study, tune
from .train import evaluate, train

_INTERRUPTED = 130


def _pointing_to_set(error: click.ClickException) -> click.ClickException:
    """Most settings have no flag of their own, though users expect one, such as --epochs."""
    if isinstance(error, click.NoSuchOption) and error.ctx and any("--set" in p.opts for p in error.ctx.command.params):
        return click.UsageError(f"{error.format_message()} Give a setting as --set KEY=VALUE.", error.ctx)
    return error


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except click.ClickException as error:
            distributed.report_once(_pointing_to_set(error).show)
            sys.exit(error.exit_code)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(_INTERRUPTED)
        except Exception as error:
            if os.environ.get("RECX_DEBUG"):
                raise
            message = str(error)
            if not isinstance(error, RecxError | OSError):
                message = f"{importing.describe(error)}\nSet RECX_DEBUG=1 to see where this came from."
            distributed.report_once(lambda: click.echo(f"Error: {printable(message)}", err=True))
            sys.exit(2 if isinstance(error, InputError) else 1)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="recbole-ext", prog_name="recx")
def main() -> None:
    """Train, score and serve sequential recommenders on your own logs."""
    # Imports make a million objects that live to the end. Full collections of them take a fifth of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    # TensorBoard's thread hands a full disk on to the main thread, which reports it.
    threading.excepthook = lambda it: None if isinstance(it.exc_value, OSError) else threading.__excepthook__(it)


@atexit.register
def _skip_the_last_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings would report their objects as leaked.
        gc.freeze()


_OF_RUNS = train, evaluate, recommend, similar, audience, export, predict, personalize, serve, promote
for command in (*_OF_RUNS, study, compare, tune, report, convert, data, embed, flower, models, doctor):
    main.add_command(command)
for command in (*main.commands.values(), *data.commands.values()):
    command.short_help = command.get_short_help_str(limit=200)  # The whole first sentence. Click would cut it short.

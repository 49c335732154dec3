from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import InputError

from . import options
from .terminal import TerminalProgress


@click.command()
@options.run_folder
@click.option("--host", default="127.0.0.1", show_default=True, help="The server has no authentication.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--threads", type=click.IntRange(1, 1024), default=1, show_default=True, help="For scoring.")
@options.rules
@options.new_items
@options.trusted_model
@options.device
def serve(run: Path, host: str, port: int, threads: int, **flags: Any) -> None:
    """Answer HTTP requests for lists or predictions.

    The rules apply to every request. Their files are read again when they change.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("Serving needs FastAPI and uvicorn. Install them with: pip install 'recbole-ext[serve]'")
    from recbole_ext.runs.api import load
    from recbole_ext.serving import server
    from recbole_ext.serving.standing_rules import RuleFlags

    opened = load(run, **options.take_loading(flags))
    server.serve(opened, RuleFlags(**flags), host, port, threads, TerminalProgress())

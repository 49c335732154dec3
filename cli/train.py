"""`recx train` and `evaluate`."""

import shlex
from pathlib import Path
from typing import Any

import click

from recbole_ext import distributed
from recbole_ext.tasks import task_of

from . import options
from .terminal import TerminalProgress, print_json, print_line, print_tables


@click.command()
@click.option(
    "--model", metavar="NAME", help="See `recx models`; or your own package.module:Class.  [default: STARRec]"
)
@click.option("--network", metavar="NAME", help="For sensing: convolutions, transformer, or your own module:Class.")
@click.option("--dataset", metavar="NAME", help="See `recx data list`.")
@click.option("--preset", metavar="NAME", help="`auto`, `quick`, `tuned` or `best`; for federated models, `paper`.")
@click.option(
    "--benchmark/--no-benchmark",
    default=None,
    help="RecBole's protocol, or the defaults for lists that will be served.  [default: by the data set]",
)
@click.option("--seed", type=int, help="For the initial weights, dropout and batch order.")
@click.option("--output", metavar="RUN", help="A new folder for the run.  [default: one under ./runs]")
@options.settings(options.offline, options.device)
@click.option("--engine", type=options.choice("local", "flower"), help="For federated models.")
@click.option("--address", "flower_address", metavar="HOST:PORT", help="A running SuperLink.  [default: start one]")
@click.option("--sites", "flower_sites", type=int, metavar="N", help="How many Flower nodes to start or to wait for.")
@click.option("--root-certificates", "flower_certificates", metavar="FILE", help="The CA of that SuperLink.")
@click.option("--insecure", "flower_insecure", is_flag=True, default=None, help="Allow plain HTTP off loopback.")
@click.option("--refit/--no-refit", default=None, help="Afterwards train again on all events, for serving.")
@click.option("--from", "warm_start_from", metavar="RUN", help="Start from this run's weights and settings.")
@click.option(
    "--resume", metavar="RUN", type=click.Path(path_type=Path), help="Go on with a run; with --output, in a copy."
)
@click.option("--dry-run", is_flag=True, help="Print the resolved settings and stop.")
@options.as_json
@distributed.process_group()
def train(output: str | None, resume: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Train a model, and score it."""
    from recbole_ext.config import yaml_io
    from recbole_ext.config.kinds import Mark
    from recbole_ext.next_item.warm_start.settings import resolve_new_run
    from recbole_ext.runs.folder import Run
    from recbole_ext.runs.lifecycle import create_run, rank_zero_progress, resume_run, train_new_run
    from recbole_ext.tasks import amend
    from recbole_ext.user_models import importing

    if resume and flags["warm_start_from"]:
        raise click.UsageError("--from starts a new run, so it does not go with --resume.")
    if resume:
        distributed.on_rank_zero(lambda: importing.trust(flags["model"], flags["network"]))
    terminal = TerminalProgress()
    layers = options.layers(**flags)
    progress = options.strict(rank_zero_progress(terminal), layers, flags["files"])
    stored = Run.open(resume).settings() if resume else None
    settings = amend(stored, layers, Mark.RESUME, progress) if stored else resolve_new_run(layers, progress)
    if dry_run:
        if not distributed.rank():
            print_json(settings) if as_json else print_line(yaml_io.dump(settings).rstrip())
        return

    terminal.quiet = not settings["show_progress"]
    run = Run.open(resume) if resume else create_run(settings, output)
    if resume and output:
        run = distributed.on_rank_zero(lambda: run.copy_to(Path(output)))
    try:
        progress.note(f"Run folder: {run.folder}")
        result = resume_run(run, settings, progress) if resume else train_new_run(run, progress)
    except KeyboardInterrupt:
        progress.warn(f"Go on with: recx train --resume {shlex.quote(str(run.folder))}")
        raise
    if distributed.rank():
        return
    if as_json:
        print_json(result)
        return
    print_line(f"{result['model']} on {result['dataset']}, seed {result['seed']}: {run.folder}")
    task = task_of(settings["model"])
    print_line("".join(f"{line}\n" for line in task.summary(result, run.settings())))
    print_tables(task.tables(result, "test"))


@click.command()
@options.run_folder
@click.option("--mode", metavar="full|uni100|pop100", help="What each target is ranked against.")
@click.option("--mask-seen/--keep-seen", default=None, help="Whether a user's earlier items are ranked.")
@click.option("--valid", is_flag=True, help="Score the validation cases instead.")
@click.option("--on", metavar="DATASET", help="Score on new data: a log's later events, or new recordings.")
@options.data_path
@options.rules
@options.shaping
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
    """Score a run's best weights on its test cases, or on new data. What is not given is as in the run.

    With --on, a next-item run's served weights are scored on the events after its last one. The data set may hold the
    whole log or only the new days, and needs timestamps. An unknown target is a miss, and a history with no known item
    gets the fallback list. `test_by_case` scores these kinds apart. The run's k-core and time filters do not apply, and
    its other filters do. The run's own item columns, user columns and text are used. A click run leaves out the events
    of new users and items, and counts them as `left_out`.

    A sensing run scores all samples of that data set. Labels are matched by name, and a client's model is scored on the
    client or subject of its name. Samples that repeat or overlap the run's training samples are left out, and are
    counted as `trained_on`. They are found by equal values, so a rounded or resampled copy goes unnoticed.
    """
    if flags["data_path"] and on is None:
        raise click.UsageError("--data-path says where the data set of --on is. A run has its own test cases.")
    from recbole_ext.api import load

    opened = load(run, device=device or "auto", model=model, progress=TerminalProgress())
    if opened.task.name != "next_item" and any(flags[key] for key in (*options.RULE_KEYS, "item_file")):
        raise click.UsageError("Rules go with a next-item run, whose scores are those of lists.")
    rules = options.take_rules(opened, flags)
    report = opened.evaluate(*options.layers(**flags, eval_args=mode and {"mode": mode}), valid=valid, on=on, **rules)
    print_json(report) if as_json else print_tables(opened.task.tables(report, "valid" if valid else "test"))

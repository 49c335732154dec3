import re
from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import RecxError

from . import options
from .terminal import TerminalProgress, print_json, print_line, print_table, print_tables


def _shard(_: click.Context, __: click.Parameter, text: str) -> slice:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("should be I/N with I from 1 to N, such as 2/8")
    return slice(int(match[1]) - 1, None, int(match[2]))


@click.command()
@click.argument("name", metavar="NAME|FILE")
@click.option("--output", type=click.Path(path_type=Path), metavar="DIR", help="[default: studies/NAME]")
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    default=1,
    help="Runs at a time. They share the cores.  [default: the study's `jobs`, else 1]",
)
@click.option("--shard", default="1/1", callback=_shard, metavar="I/N", help="Run only every Nth run, from the Ith.")
@click.option("--dataset", "datasets", multiple=True, metavar="NAME", help="In place of the study's data sets.")
@click.option("--seed", "seeds", multiple=True, type=int, help="In place of the study's seeds.")
@click.option("--variant", "variants", multiple=True, metavar="NAME", help="Only these variants.")
@options.settings(options.offline, options.device)
@click.option("--dry-run", is_flag=True, help="Check the file, its data and its models, and list the runs.")
@options.as_json
def study(name: str, output: Path | None, jobs: int, shard: slice, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Tune and train variants x data sets x seeds, then compare them and write a report.

    Run it again to go on after an interruption. Try `recx study shortlist --dataset NAME`.
    """
    from recbole_ext.studies.conduct import Study

    progress, only = TerminalProgress(), {key: flags.pop(key) for key in ("datasets", "seeds", "variants")}
    chosen = Study(name, output, options.layers(**flags), only, shard)
    if dry_run:
        runs = chosen.dry_run(progress)
        rows = [[run["run"], run["folder"], "yes" if run["finished"] else "no"] for run in runs]
        print_json(runs) if as_json else print_table(["Run", "Folder", "Finished"], rows)
        return
    given = click.get_current_context().get_parameter_source("jobs") != click.ParameterSource.DEFAULT
    folder, summary = chosen.run(jobs if given else None, progress)
    if summary.pop("complete"):
        from recbole_ext.studies.runs_report import RunsReport

        report = RunsReport(folder.path)
        for warning in report.warnings:
            progress.warn(warning)
        summary |= report.comparison | {"report": str(report.write()), "advice": report.advice}
        if not as_json:
            first = ("paper", "cost") if folder.advice else ("scores", "comparisons", "transfer")
            print_tables([table for key in (*first, "not_compared") for table in report.tables() if table.key == key])
            print_line("\n\n".join([f"\nReport: {summary['report']}", *report.advice]))
    elif not as_json:
        print_line(f"{summary['unfinished']} runs are not finished. `recx report` shows the others.")
    if as_json:
        print_json(summary)
    if failures := summary["failed"]:
        lines = (f"{title}: {reason}" for title, reason in failures.items())
        raise RecxError("\n  ".join([f"{len(failures)} runs failed. The same command tries them again.", *lines]))

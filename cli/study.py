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
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="Runs at a time. They share the cores.")
@click.option("--shard", default="1/1", callback=_shard, metavar="I/N", help="Run only every Nth run, from the Ith.")
@click.option("--dataset", "datasets", multiple=True, metavar="NAME", help="In place of the study's data sets.")
@click.option("--seed", "seeds", multiple=True, type=int, help="In place of the study's seeds.")
@click.option("--variant", "variants", multiple=True, metavar="NAME", help="Only these variants.")
@options.settings(options.offline, options.device)
@click.option("--dry-run", is_flag=True, help="List the runs and stop.")
@options.as_json
def study(name: str, output: Path | None, jobs: int, shard: slice, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Train variants x data sets x seeds, then compare them and write a report.

    Run it again to go on after an interruption. Try `recx study demo`.
    """
    from recbole_ext.studies.plan import plan
    from recbole_ext.studies.runner import run_jobs
    from recbole_ext.studies.staleness import is_finished, refuse_stale_runs

    progress, only = TerminalProgress(), {key: flags.pop(key) for key in ("datasets", "seeds", "variants")}
    folder, planned = plan(name, output, options.layers(**flags), only, progress)
    refuse_stale_runs(folder, planned, progress)
    runs = [{"run": job.title, "folder": str(job.folder), "finished": is_finished(job)} for job in planned[shard]]
    if dry_run:
        rows = [list(run.values()) for run in runs]
        print_json(runs) if as_json else print_table(["Run", "Folder", "Finished"], rows)
        return
    folder.save()
    waiting = [job for job, run in zip(planned[shard], runs, strict=True) if not run["finished"]]
    progress.note(f"Study folder: {folder.path}. {len(runs) - len(waiting)} of {len(runs)} runs are already finished.")
    failures = run_jobs(waiting, jobs, progress)
    summary = {"folder": str(folder.path), "trained": len(waiting) - len(failures), "failed": failures}
    summary["unfinished"] = left = len(folder.unfinished())
    if left <= len(failures) < len(planned):  # Otherwise other shards are still at work.
        from recbole_ext.studies.report import Report

        report = Report(folder.path)
        for warning in report.warnings:
            progress.warn(warning)
        summary |= report.comparison | {"report": str(report.write())}
        if not as_json:
            print_tables([table for table in report.tables() if table.key in ("scores", "comparisons", "not_compared")])
            print_line(f"\nReport: {summary['report']}")
    elif not as_json:
        print_line(f"{left} runs are not finished. `recx report` shows the others.")
    if as_json:
        print_json(summary)
    if failures:
        lines = (f"{title}: {reason}" for title, reason in failures.items())
        raise RecxError("\n  ".join([f"{len(failures)} runs failed. The same command tries them again.", *lines]))

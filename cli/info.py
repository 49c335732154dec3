"""`recx models` and `doctor`."""

import click

from recbole_ext import registry
from recbole_ext.errors import ProcessFailed

from . import options
from .terminal import print_json, print_table


@click.command()
@options.as_json
def models(as_json: bool) -> None:
    """List the models. `recx train --dry-run` shows a model's settings."""
    if as_json:
        print_json([{"name": entry.name, "summary": entry.summary} for entry in registry.ALL_MODELS])
    else:
        print_table(["Model", "What it is"], [(entry.name, entry.summary) for entry in registry.ALL_MODELS])


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Show versions and hardware, and check the compiled kernels."""
    from recbole_ext.doctor import diagnose

    report = diagnose()
    checks = report["checks"]
    if as_json:
        print_json(report)
    else:
        facts = {name: value for name, value in report.items() if not isinstance(value, dict)}
        facts |= {"gpus": ", ".join(report["gpus"]) or "none", "memory_gb": str(report["memory_gb"])}
        facts |= {"unusable_gpus": "; ".join(report["unusable_gpus"])} if "unusable_gpus" in report else {}
        verdicts = {f"{name} kernel": "matches its reference" if ok else "WRONG" for name, ok in checks.items()}
        print_table(["Item", "Found"], (report["versions"] | facts | verdicts).items())
    if not all(checks.values()):
        raise ProcessFailed("A compiled kernel disagrees with its reference. Do not trust results from this machine.")

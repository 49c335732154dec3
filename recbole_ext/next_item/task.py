"""The next-item task, as `tasks.Task` describes it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.data.dataset import Dataset
from recbole_ext.display import Table, protocol_name
from recbole_ext.next_item.cases import cases, comparable_by, default_metric  # noqa: F401
from recbole_ext.next_item.loading import load_dataset as load_data  # noqa: F401
from recbole_ext.next_item.settings import NextItemSettings, check  # noqa: F401
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import Job, RunData

if TYPE_CHECKING:
    import torch

name, step_key, unit, federated = "next_item", "epochs", "users", False
property_files: tuple[str, ...] = ("packed",)
Settings: type = NextItemSettings
Data: type[RunData] = Dataset
_IN_EACH_ROW = ("split", "mode", "mask_seen", "sampler", "eval_seed", "cases_with_fewer_negatives")


def job(run: Run, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress) -> Job:
    from recbole_ext.next_item.job import NextItemJob

    return NextItemJob(run, settings, data, device, progress)


def open_run(run: Run, device: str, new_items: Path | None, progress: Progress) -> Any:
    from recbole_ext.next_item.recommender import Recommender

    return Recommender(run, device, new_items, progress)


def summary(result: dict[str, Any], settings: NextItemSettings) -> Iterator[str]:
    if text := result.get("text"):
        yield f"Item text from {text['encoder']}, for {text['coverage']:.1%} of items"
    if result["valid"]:
        metric = settings["valid_metric"].lower()
        score = f"{metric} {result['valid'][metric]:.4f} ({protocol_name(result['valid_protocol'])})"
        yield f"Epoch {result['best_step']} of {len(result['history'])} is best on validation: {score}"
    if "cross_domain_attention" in result:
        yield f"Share of attention that crosses domains: {result['cross_domain_attention']:.4f}"


def tables(report: dict[str, Any], part: str) -> list[Table]:
    """A row for each protocol, and then a row for each domain."""
    reports, protocol = report.get("protocols", [report]), report["protocol"]
    if not (names := list(dict.fromkeys(metric for one in reports for metric in one[part]))):
        return [Table(part, "There are no test cases.", [], [])]
    rows = [[protocol_name(one["protocol"]), *map(one[part].get, names)] for one in reports]
    unusual = [f"{key} {value}" for key, value in protocol.items() if key not in _IN_EACH_ROW]
    found = [Table(part, "", [f"{part.title()} ({', '.join([protocol['split'], *unusual])})", *names], rows)]
    if groups := report.get(f"{part}_by_domain"):
        total = {"cases": sum(group["cases"] for group in groups.values())}
        means = [(f"({kind} mean)", report[f"{part}_{kind}"] | total) for kind in ("macro", "micro")]
        rows = [[title, *map(row.get, ["cases", *names])] for title, row in [*groups.items(), *means]]
        found.append(Table("by_domain", "", [f"By domain ({protocol_name(protocol)})", "cases", *names], rows))
    return found

"""How long a warm start with a week of new events takes to reach a fresh model's best validation score.

    python scripts/benchmark_warm_start.py --dataset online-retail --set preset=quick --set mask_seen=false

The earlier run has the log without its last week. The fresh run and the warm start have the whole log. Each validates
on the last week that it has. A time is the CPU time from the start of the run to the end of the epoch, so it includes
loading the data and validating. The fresh run's time ends at its best epoch.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import recbole_ext
from recbole_ext.data.loading import load_log
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import user_layers
from recbole_ext.tasks import resolve

WEEK, TARGET = 7 * 86_400, 1 / 3


class Clock(Progress):
    """Keeps each validated epoch's number, CPU time and score."""

    def __init__(self, metric: str) -> None:
        self._metric, self._started = metric, time.process_time()
        self.epochs: list[tuple[int, float, float]] = []

    def step(self, entry: dict[str, Any]) -> None:
        if entry["valid"]:
            self.epochs.append((entry["step"], time.process_time() - self._started, entry["valid"][self._metric]))


def write_logs(settings: Any, share: float, folder: Path) -> None:
    """The data sets `earlier` and `whole`, with the ids and times of a random sample of the users."""
    data = load_log(settings)
    assert data.seconds is not None
    chosen = np.random.default_rng(settings["seed"]).random(data.n_users) < share
    rows = [row for row in zip(data.event_users(), data.items, data.seconds, strict=True) if chosen[row[0]]]
    end = max(seconds for *_, seconds in rows)
    for name, limit in {"earlier": end - WEEK, "whole": end}.items():
        lines = [f"{data.user_tokens[u]}\t{data.item_tokens[i]}\t{t}\n" for u, i, t in rows if t <= limit]
        (folder / name).mkdir(parents=True)
        header = "user_id:token\titem_id:token\ttimestamp:float\n"
        (folder / name / f"{name}.inter").write_text(header + "".join(lines), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="STARRec")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--data-path")
    parser.add_argument("--users", type=float, default=1.0, help="the share of the users to keep")
    parser.add_argument("--set", action="append", default=[], dest="assignments", help="for the two fresh runs")
    parser.add_argument("--output", type=Path, help="a new folder in which to keep the logs and the runs")
    options = parser.parse_args()
    given = {key: value for layer in user_layers(assignments=options.assignments) for key, value in layer.items()}
    settings = resolve([given, {"model": options.model, "dataset": options.dataset, "data_path": options.data_path}])
    metric = settings["valid_metric"].lower()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        write_logs(settings, options.users, folder)

        def timed(name: str, dataset: str, own: dict[str, Any]) -> tuple[list[tuple[int, float, float]], Any]:
            clock, place = Clock(metric), {"data_path": str(folder), "tensorboard": False}
            result = recbole_ext.train(options.model, dataset, folder / "runs" / name, own | place, progress=clock)
            return clock.epochs, result

        cold = given | {"eval_args": {"split": {"TS": ["7d", "0d"]}}}
        timed("earlier", "earlier", cold)  # This also compiles the kernels.
        fresh, result = timed("fresh", "whole", cold)
        warm, warm_result = timed("warm", "whole", {"warm_start_from": str(folder / "runs" / "earlier")})
    best = max(fresh, key=lambda epoch: epoch[2])
    reached = next((epoch for epoch in warm if epoch[2] >= best[2]), None)
    print(result["counts"], warm_result["warm_start"], sep="\n")
    print(f"| Run | Epoch | CPU time | Validation {metric} |\n|---|---|---|---|")
    for name, epochs in {"Fresh": fresh, "Warm start": warm}.items():
        print("\n".join(f"| {name} | {epoch} | {seconds:.1f} s | {score:.4f} |" for epoch, seconds, score in epochs))
    if reached:
        ratio = reached[1] / best[1]
        print(f"The warm start takes {ratio:.2f} of the time. A third: {'met' if ratio <= TARGET else 'missed'}.")
    else:
        print("The warm start does not reach the fresh model's score. A third: missed.")


if __name__ == "__main__":
    main()

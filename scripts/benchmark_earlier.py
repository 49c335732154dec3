"""Today's code beside an earlier commit's, with the same settings.

    python scripts/benchmark_earlier.py epochs 55f45b3
    python scripts/benchmark_earlier.py sensing 55f45b3 [--dataset wisdm]
    python scripts/benchmark_earlier.py shop COMMIT online-retail.parquet

`epochs` times STARRec on Beauty and ML-1M, and `sensing` rounds of FedAvg and FedAli. Each takes the fastest after the
first. `shop` converts Online Retail, trains with no flag and writes all lists.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from benchmarks.commands import Watched, installed
from benchmarks.limit import matmul_rate
from benchmarks.table import HEADER, row, share
from torch.utils.flop_counter import FlopCounterMode

from recbole_ext import machine
from recbole_ext.federated.job import build_strategy
from recbole_ext.sensing.data.loading import load_samples
from recbole_ext.tasks import resolve

ROUNDS = 4
# The defaults of release 55f45b3, where they are not today's.
AS_RELEASED: dict[str, Any] = {"network": "transformer", "n_layers": 2, "derived_channels": False, "baseline": False}
AS_RELEASED |= {"server_adam": False, "lr_decay_round": None, "learning_rate": 0.003, "label_smoothing": 0.0}
AS_RELEASED |= {"local_epochs": 2, "train_batch_size": 64}


def step_seconds(model: str, dataset: str, output: Path, package: Path | None, settings: dict[str, Any]) -> float:
    """Of an epoch or a round. The `settings` are for today's code alone."""
    own = () if package else (f"--set={key}={json.dumps(value)}" for key, value in settings.items())
    with Watched("train", "--model", model, "--dataset", dataset, "--output", output, *own, package=package) as command:
        return min([float(command.until(r"^(?:Round|Epoch) \d+: .*?([\d.]+) s")[1]) for _ in range(ROUNDS)][1:])


def epochs(options: argparse.Namespace, earlier: Path, folder: Path) -> Iterator[str]:
    for name in ("amazon-beauty", "ml-1m"):
        mine, theirs = (step_seconds("STARRec", name, folder / f"{name}{not x}", x, {}) for x in (None, earlier))
        yield share(f"STARRec epoch, {name}", mine, options.commit, theirs, 1)


def round_flops(model: str, dataset: str) -> float:
    """Of the matrix products, forward and backward."""
    data = load_samples(settings := resolve([AS_RELEASED | {"model": model, "dataset": dataset}]))
    strategy: Any = build_strategy(settings, data, torch.device("cpu"))
    with machine.kernels_of({"kernels": "reference"}), FlopCounterMode(display=False) as counter:
        strategy.model.train()(torch.zeros(size := settings["train_batch_size"], *data.shape)).sum().backward()
    return counter.get_total_flops() / size * strategy.n_targets * settings["local_epochs"]


def sensing(options: argparse.Namespace, earlier: Path, folder: Path) -> Iterator[str]:
    for model in ("FedAvg", "FedAli"):
        mine, theirs = (
            step_seconds(model, options.dataset, folder / f"{model}{not x}", x, AS_RELEASED) for x in (None, earlier)
        )
        yield share(f"A {model} round, {options.dataset}", mine, options.commit, theirs, 0.4)
        flops, rate = round_flops(model, options.dataset), matmul_rate("cpu")
        peer = f"{flops / 1e9:.0f} GFLOP at {rate / 1e9:.0f} a second"
        yield row("Its share of the rate of matrix products", f"{mine:.1f} s", peer, f"{flops / rate / mine:.0%}")


def whole_job(table: Path, folder: Path, package: Path | None, *filters: str) -> tuple[float, dict[str, float]]:
    conversion = "--session", "InvoiceNo", "--title", "Description", "--where", "Quantity>0", *filters
    seconds = 0.0
    for arguments in (
        ("convert", "table", table, "--name", "shop", "--output", folder, *conversion),
        ("train", "--dataset", "shop", "--data-path", folder, "--output", folder / "run"),
        ("recommend", folder / "run", "--all-users", "--output", folder / "lists.csv"),
    ):
        with Watched(*arguments, package=package) as command:
            command.output()
        seconds += command.seconds
    return seconds, json.loads((folder / "run" / "result.json").read_bytes())["test"]


def shop(options: argparse.Namespace, earlier: Path, folder: Path) -> Iterator[str]:
    for package in (None, earlier):
        whole_job(options.table, folder / f"compile{not package}", package, "--where", "CustomerID<12450")
    (mine, ours), (theirs, score) = (whole_job(options.table, folder / str(not x), x) for x in (None, earlier))
    work, peer = (f"{who}, NDCG@10 {x['ndcg@10']:.4f}" for who, x in (("All lists", ours), (options.commit, score)))
    yield share(work, mine, peer, theirs, 0.5, ours["ndcg@10"] >= 0.99 * score["ndcg@10"])


WORKS = {"epochs": epochs, "sensing": sensing, "shop": shop}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=list(WORKS))
    parser.add_argument("commit")
    parser.add_argument("table", type=Path, nargs="?", default="online-retail.parquet")
    parser.add_argument("--dataset", default="wisdm")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(HEADER)
        for line in WORKS[options.work](options, installed(options.commit, Path(folder)), Path(folder)):
            print(line, flush=True)


if __name__ == "__main__":
    main()

"""Times recx beside stock RecBole in one run, and prints the table in docs/performance.md.

    python scripts/benchmark.py [--datasets amazon-beauty ml-1m] [--device cuda] [--precision bf16]

Each side runs in a process of its own. Use an idle machine. Stock RecBole needs about 12 GB for ML-1M.
"""

import argparse
import itertools
import logging
import math
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import recbole_ext
from recbole_ext import compat
from recbole_ext.config.settings import resolve
from recbole_ext.data.loading import load_dataset
from recbole_ext.data.packing import Layout
from recbole_ext.ops.scan import reference_scan, selective_scan
from recbole_ext.training.diagnosis import diagnose

STOCK_EVENTS = 12_000  # Stock RecBole pads every row to the window, so its batches cost the same on a sample.


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The fastest of some calls, each with the work that it queued on a GPU."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def ours(dataset: str, device: str, precision: str) -> dict[str, float]:
    """A whole STARRec run of one epoch with the defaults, and then pop100 on the run folder."""
    settings = {"epochs": 1, "device": device, "precision": precision}
    with tempfile.TemporaryDirectory() as folder:
        recbole_ext.train("STARRec", "ml-100k", f"{folder}/compile", settings | {"user_inter_num_interval": "[0,25]"})
        result = recbole_ext.train("STARRec", dataset, f"{folder}/run", settings)
        run = recbole_ext.load(f"{folder}/run", device=device)
        pop100 = seconds(lambda: run.evaluate({"eval_args": {"mode": "pop100"}, "sampler": "recbole"}))
    return {"epoch": result["history"][0]["train_seconds"], "pop100": pop100, "memory": result["peak_memory_mb"]}


def stock(dataset: str, batches: int, anomaly_detection: bool, device: str) -> dict[str, float]:
    """RecBole's SASRec with its defaults and its own loaders and trainer: its fastest batch, scaled up."""
    settings = resolve([{"model": "SASRec", "dataset": dataset}])
    data = load_dataset(settings)
    counts = data.counts()
    warnings.simplefilter("ignore")
    logging.disable()
    compat.repair_recbole()
    # As shipped, importing any of RecBole's sequential models turns this on. recx's repairs had turned it off.
    torch.autograd.set_detect_anomaly(anomaly_detection)
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.model.sequential_recommender import SASRec
    from recbole.trainer import Trainer

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.argv = sys.argv[:1]
        Path("sample").mkdir()
        events = range(min(STOCK_EVENTS, len(data.items)))
        rows = [f"{data.offsets.searchsorted(e, 'right')}\t{data.items[e]}\t{e}\n" for e in events]
        Path("sample/sample.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + "".join(rows))
        Path("sample/sample.item").write_text("\n".join(["item_id:token", *map(str, range(1, data.n_items))]))
        options = {
            "data_path": ".",
            "gpu_id": os.environ.get("CUDA_VISIBLE_DEVICES", "0") if device == "cuda" else "",
            "load_col": None,
            "train_neg_sample_args": None,
            "MAX_ITEM_LIST_LENGTH": settings["MAX_ITEM_LIST_LENGTH"],
            "eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO", "mode": "pop100"},
        }
        config = Config(SASRec, "sample", config_dict=options)
        train, _, test = data_preparation(config, create_dataset(config))
        trainer = Trainer(config, SASRec(config, train.dataset).to(config["device"]))
        assert trainer.device.type == device
        trainer.tot_item_num = train.dataset.item_num
        assert trainer.tot_item_num == data.n_items
        feed, cases = iter(train), iter(test)
        step = seconds(lambda: trainer._train_epoch(itertools.islice(feed, 1), 0), batches)
        trainer.model.eval()
        with torch.no_grad():
            ranking = seconds(lambda: trainer._neg_sample_batch_eval(next(cases)), batches)
    return {
        "epoch": step * counts["train_targets"] / config["train_batch_size"],
        "pop100": ranking * counts["test_cases"] / test.step,
    }


def scans(device: str) -> list[float]:
    """Forward and backward, on 64 sequences of 50 tokens with 128 channels and 32 states."""
    layout, tokens = Layout([50] * 64, device), 3200
    inputs = [torch.randn(tokens, 128), torch.rand(tokens, 128), -torch.rand(128, 32), *torch.randn(2, tokens, 32)]
    leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]

    def timed(scan: Callable[..., torch.Tensor]) -> float:
        return seconds(lambda: torch.autograd.grad(scan(*leaves, layout).square().sum(), leaves), 10)

    return [timed(selective_scan), timed(reference_scan)]


def row(work: str, mine: float, peer: str, theirs: float) -> None:
    digits = [max(0, 2 - math.floor(math.log10(value))) for value in (mine, theirs)]
    print(
        f"| {work} | {mine:,.{digits[0]}f} s | {peer}: {theirs:,.{digits[1]}f} s | {theirs / mine:,.0f}x |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--datasets", nargs="*", default=["amazon-beauty", "ml-1m"])
    parser.add_argument("--stock-batches", type=int, default=2, choices=range(1, 5), help="batches to time")
    parser.add_argument("--no-anomaly", action="store_true", help="turn off the anomaly detection that RecBole ships")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for both sides")
    parser.add_argument("--precision", choices=["float32", "bf16"], default="float32", help="for recx's epoch")
    options = parser.parse_args()
    device = options.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    facts = diagnose()
    hardware = f"{facts['gpus'][0]}, scan {facts['scan']}" if device == "cuda" else f"{facts['threads']} threads"
    print(f"{hardware}, torch {facts['versions']['torch']}, {options.precision}\n")
    print("| Work | recx | Peer | Ratio |\n|---|---|---|---|")
    fused, loop = alone(scans, device)
    row("Scan, forward and backward", fused, "per-step PyTorch loop", loop)
    for dataset in options.datasets:
        mine = alone(ours, dataset, device, options.precision)
        theirs = alone(stock, dataset, options.stock_batches, not options.no_anomaly, device)
        row(f"STARRec epoch, {dataset}", mine["epoch"], "RecBole SASRec", theirs["epoch"])
        row(f"pop100 evaluation, {dataset}", mine["pop100"], "RecBole SASRec", theirs["pop100"])
        print(f"| Peak memory of a whole run, {dataset} | {mine['memory']:,.0f} MB | | |", flush=True)


if __name__ == "__main__":
    main()

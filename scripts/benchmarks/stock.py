"""RecBole's SASRec with its defaults and its own loaders and trainer, on a sample of the events."""

import itertools
import logging
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Collection
from contextlib import chdir
from pathlib import Path

import torch

from benchmarks.timing import seconds
from recbole_ext import compat, machine
from recbole_ext.data.dataset import Dataset
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.tasks import resolve

STOCK_EVENTS = 12_000  # Stock RecBole pads every row to the window, so its batches cost the same on a sample.
SLOW_BATCH = 15  # Seconds. By default such a batch is timed only once.


def _write_sample(data: Dataset) -> None:
    Path("sample").mkdir()
    events = range(min(STOCK_EVENTS, len(data.items)))
    rows = [f"{data.offsets.searchsorted(e, 'right')}\t{data.items[e]}\t{e}\n" for e in events]
    Path("sample/sample.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + "".join(rows))
    Path("sample/sample.item").write_text("\n".join(["item_id:token", *map(str, range(1, data.n_items))]))


def stock(dataset: str, rows: Collection[str], batches: int | None, anomaly: bool, device: str) -> dict[str, float]:
    """Seconds on all the data, scaled up from the fastest batch; and the process's peak memory."""
    settings = resolve([{"model": "SASRec", "dataset": dataset}])
    data = load_dataset(settings)
    counts, found = data.counts(), {}
    turns = (batches, math.inf) if batches else (2, SLOW_BATCH)
    warnings.simplefilter("ignore")
    logging.disable()
    compat.repair_recbole()
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.model.sequential_recommender import SASRec
    from recbole.trainer import Trainer

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        sys.argv = sys.argv[:1]
        _write_sample(data)
        mode = {"valid": "full", "test": "pop100"}
        options = {
            "data_path": ".",
            "gpu_id": os.environ.get("CUDA_VISIBLE_DEVICES", "0") if device == "cuda" else "",
            "load_col": None,
            "train_neg_sample_args": None,
            "MAX_ITEM_LIST_LENGTH": settings["MAX_ITEM_LIST_LENGTH"],
            "eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO", "mode": mode},
        }
        config = Config(SASRec, "sample", config_dict=options)
        train, full, sampled = data_preparation(config, create_dataset(config))
        trainer = Trainer(config, SASRec(config, train.dataset).to(config["device"]))
        assert trainer.device.type == device
        trainer.tot_item_num = train.dataset.item_num
        assert trainer.tot_item_num == data.n_items

        def epoch(detect_anomalies: bool) -> float:
            """As shipped, importing any of RecBole's sequential models turns that on. recx's repairs turn it off."""
            torch.autograd.set_detect_anomaly(detect_anomalies)
            step = seconds(lambda: trainer._train_epoch(itertools.islice(train, 1), 0), *turns)
            return step * counts["train_targets"] / min(config["train_batch_size"], len(train.dataset))

        if {"epoch", "whole", "memory"} & set(rows):
            found["epoch, no detection"] = epoch(False)  # First, so that the cold batch is not in both figures.
        if "epoch" in rows and anomaly:
            found["epoch"] = epoch(True)
        trainer.model.eval()
        if "pop100" in rows:
            with torch.no_grad():
                batch = seconds(lambda: trainer._neg_sample_batch_eval(next(iter(sampled))), *turns)
            found["pop100"] = batch * counts["test_cases"] / sampled.step
        if "ranking" in rows:
            ranking = seconds(lambda: trainer.evaluate(full, load_best_model=False), *turns)
            found["ranking"] = ranking * counts["test_cases"] / len(full.dataset)
    return found | {"memory": machine.peak_memory_mb()}

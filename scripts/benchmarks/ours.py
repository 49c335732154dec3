"""recx's side: a whole run, its evaluation, and SASRec's rate."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import recbole_ext
from benchmarks.generated import generated
from benchmarks.timing import SampledEpochs, seconds
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import table_protocols
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.runs.checkpoint import load_weights
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import resolve

SAMPLED_TARGETS = 100_000


def whole_run(dataset: str, folder: Path, settings: Any) -> dict[str, Any]:
    """What `recx train` reports for STARRec, from a fresh process."""
    command = [sys.executable, "-m", "recbole_ext", "train", "--model", "STARRec", "--dataset", dataset, "--json"]
    command += ["--output", str(folder), *(f"--set={key}={json.dumps(value)}" for key, value in settings.items())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def pop100(folder: Path, device: str) -> float:
    run = recbole_ext.load(folder, device=device)
    return seconds(lambda: run.evaluate({"eval_args": {"mode": "pop100"}, "sampler": "recbole"}), 2)


def all_protocols(folder: Path, device: str) -> float:
    """Every test case under each protocol of a run's closing table, with the metrics."""
    run, where = Run.open(folder), torch.device(device)
    settings, data = run.settings(), run.data(Dataset)
    load_weights(run.best_file, model := build_model(settings, data, where))
    return seconds(lambda: evaluate(model, data, Split.TEST, table_protocols(settings), settings, where), 2)


def sasrec_settings(dataset: str) -> Any:
    """In RecTools' shape, whose feed-forward layer is no wider than the model."""
    settings = resolve([{"model": "SASRec", "dataset": dataset, "softmax_samples": "full"}])
    return settings | {"inner_size": settings["hidden_size"]}


def sasrec_rate(dataset: str, device: str) -> float:
    """Targets a second, after two batches of warm-up."""
    settings = sasrec_settings(dataset)
    epochs = SampledEpochs(Trainer(settings, load_dataset(settings), torch.device(device)))
    epochs.train(2 * settings["train_batch_size"])
    started = time.perf_counter()
    return epochs.train(SAMPLED_TARGETS) / (time.perf_counter() - started)


def both_precisions(dataset: str, device: str, epochs: int) -> dict[str, tuple[float, float]]:
    """STARRec's fastest epoch and last validation score, by precision. The two take their epochs in turn."""
    settings = resolve([{"model": "STARRec", "dataset": dataset}])
    data, where = load_dataset(settings), torch.device(device)
    trainers = {name: Trainer(settings | {"precision": name}, data, where) for name in ("float32", "bf16")}
    turns = [{name: one.train_epoch(n + 1)["train_seconds"] for name, one in trainers.items()} for n in range(epochs)]
    return {name: (min(turn[name] for turn in turns), one.validate()["ndcg@10"]) for name, one in trainers.items()}


def large_ranking(items: int, cases: int, device: str) -> tuple[float, float]:
    """Seconds to rank all items with seen ones kept and masked, by an untrained STARRec; and the products' FLOPs."""
    settings, where = resolve([{"model": "STARRec", "dataset": "generated"}]), torch.device(device)
    model = build_model(settings, data := generated(np.full(cases, 10), items), where)
    protocols = [protocol for protocol in table_protocols(settings) if not protocol.sampler]
    work = partial(evaluate, model, data, Split.TEST, protocols, settings, where)
    return seconds(work, 2), 2.0 * cases * items * settings["hidden_size"]


def all_lists(dataset: str, folder: Path, device: str) -> float:
    """Ten unseen items for every user, as a DataFrame, from SASRec in RecTools' shape."""
    settings = {"inner_size": sasrec_settings(dataset)["inner_size"], "epochs": 1, "device": device}
    recbole_ext.train("SASRec", dataset, folder, settings)
    run = recbole_ext.load(folder, device=device)
    return seconds(lambda: run.recommend_users(as_frame=True), 3)

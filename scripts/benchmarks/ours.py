"""recx's side: a whole run, its evaluation, and SASRec's rate."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import recbole_ext
from benchmarks.timing import SampledEpochs, seconds
from recbole_ext.config.settings import resolve
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import table_protocols
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.runs.checkpoint import load_weights
from recbole_ext.runs.folder import Run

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
    return seconds(lambda: evaluate(model, data, Part.TEST, table_protocols(settings), settings, where), 2)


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

"""Trains, resumes, evaluates and serves every model family on CUDA, compares with the CPU, and times stock RecBole.

    python scripts/check_gpu.py [--minutes 8] [--datasets amazon-beauty ml-1m] [--only NAME...]

It needs no download: the checks use the built-in data. A failure is printed and the rest goes on. Work that would start
after the time limit is listed as not run. The exit status is 1 if anything failed or was not run.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarks import ours
from benchmarks.stock import stock
from benchmarks.timing import alone, figure

import recbole_ext
from recbole_ext.doctor import diagnose
from recbole_ext.tasks import task_of

SHORT_USERS = {"user_inter_num_interval": "[0,30]"}  # About 5,000 events of ml-100k.
TWO_DOMAINS = {"unrelated_domain": True}
FAMILIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("STARRec", "Mamba4Rec", "SASRec", "BERT4Rec", "GRU4Rec", "LinRec", "SIGMA")},
    **{name: {} for name in ("HSTU", "eSASRec", "BSARec", "PCTM", "NARM", "MRFF", "FedNCF", "FedAli", "FedAvg")},
    **{name: {} for name in ("SCAFFOLD", "Ditto")},  # Every sensing run trains FedRidge too, as its baseline.
    "STARRec in bf16, with a preset": {"preset": "quick", "precision": "bf16", "lr_schedule_epochs": 2},
    "M2Rec": {"use_text": False},
    "AutoCDSR": TWO_DOMAINS,
    "AutoCDSRPlus": TWO_DOMAINS,
}
SCORE_TOLERANCE, LOSS_TOLERANCE = 0.02, 0.1  # Relative. Dropout differs by device, so two trainings are only alike.


def served_scores(run: Any) -> np.ndarray:
    if run.task.name == "sensing":
        samples = np.random.default_rng(0).uniform(0, 255, (16, 8, 8, 1)).astype(np.uint8)
        return np.array([found.probability for found in run.predict(samples)])
    return np.array([[entry.score for entry in entries] for _, entries in run.recommend_users(run.users[:16])])


def check_family(name: str, device: str, folder: Path) -> str:
    """The same weights must score and serve alike on both devices, and both trainings must reach a similar loss."""
    model = name.partition(" ")[0]
    task, results = task_of(model), {}
    dataset, settings = ("digits", {}) if task.name == "sensing" else ("ml-100k", SHORT_USERS)
    for side, where in {"gpu": device, "cpu": "cpu"}.items():
        recbole_ext.train(
            model, dataset, folder / side, settings | FAMILIES[name] | {task.step_key: 1, "device": where}
        )
        results[side] = recbole_ext.resume(folder / side, {task.step_key: 2})
    losses = [result["history"][-1].get("loss") or 0 for result in results.values()]
    np.testing.assert_allclose(losses[0], losses[1], rtol=LOSS_TOLERANCE, err_msg="the training losses differ")
    opened: list[Any] = [recbole_ext.load(folder / "gpu", device=where) for where in (device, "cpu")]
    metrics = [list(run.evaluate()["test"].values()) for run in opened]
    np.testing.assert_allclose(
        metrics[0], metrics[1], rtol=SCORE_TOLERANCE, atol=0.005, err_msg="the test scores differ"
    )
    lists = [served_scores(run) for run in opened]
    np.testing.assert_allclose(lists[0], lists[1], rtol=SCORE_TOLERANCE, atol=0.005, err_msg="the served scores differ")
    memory = results["gpu"].get("peak_gpu_memory_mb", 0)
    return f"loss {losses[0]:.4f}, and {losses[1]:.4f} on the CPU; {memory:,.0f} MB of GPU memory"


def check_kernels() -> str:
    facts = diagnose()
    assert all(facts["checks"].values()), facts["checks"]
    return f"{', '.join(facts['gpus']) or 'no GPU'}; scan {facts['scan']}; torch {facts['versions']['torch']}"


def time_epochs(dataset: str, device: str, folder: Path) -> str:
    mine = ours.whole_run(dataset, folder, {"epochs": 2, "device": device})["history"][1]["train_seconds"]
    theirs = alone(stock, dataset, {"epoch"}, 4, False, device)["epoch, no detection"]
    return f"STARRec {figure(mine)} s, RecBole's SASRec {figure(theirs)} s: {figure(theirs / mine)}x as fast"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--datasets", nargs="*", default=["ml-100k"], help="for the times beside stock RecBole")
    parser.add_argument("--only", nargs="*", choices=list(FAMILIES), default=list(FAMILIES), metavar="NAME")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script")
    options, started, passed = parser.parse_args(), time.monotonic(), True
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    with tempfile.TemporaryDirectory() as scratch:
        checks: dict[str, Callable[[], str]] = {"Kernels": check_kernels}
        checks |= {name: partial(check_family, name, options.device, Path(scratch, name)) for name in options.only}
        for name in options.datasets:
            checks[f"An epoch on {name}"] = partial(time_epochs, name, options.device, Path(scratch, name))
        for name, check in checks.items():
            ok, text = False, "not run, for lack of time"
            if time.monotonic() - started < 60 * (options.minutes - 1):  # The last check gets a minute.
                try:
                    ok, text = True, check()
                except (Exception, SystemExit):
                    text = traceback.format_exc()
            passed &= ok
            print(f"{'ok    ' if ok else 'FAILED'} {time.monotonic() - started:4.0f} s  {name}: {text}", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

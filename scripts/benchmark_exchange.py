"""The bytes that two ranks exchange in a step, beside the all-reduce of the whole item table.

    python scripts/benchmark_exchange.py [--items 1000000]

It starts torchrun on loopback, and reads that interface's counter, so use an idle Linux machine. Dropout is off, and
the ranks' weights are compared with those of one process that takes the same steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
from benchmarks.generated import generated
from benchmarks.table import HEADER, row
from safetensors.torch import load_file

from recbole_ext import distributed
from recbole_ext.next_item.training import loop
from recbole_ext.runs.checkpoint import save_weights, snapshot
from recbole_ext.tasks import resolve

BATCH, STEPS, MOST_SHARE, ROUNDING = 4096, 10, 0.05, 1e-3
SETTINGS = {"model": "STARRec", "dataset": "generated", "dropout_prob": 0.0, "attn_dropout_prob": 0.0}


def sent() -> int:
    distributed.gather(None)  # Waits for the other rank.
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def train(items: int, weights: Path, *, dense: bool = False) -> float:
    """Saves the weights after one short epoch. Returns the megabytes of a step."""
    settings = resolve([SETTINGS | {"train_batch_size": BATCH // distributed.size()}])
    data = generated(np.full(BATCH * STEPS // 8, 11), items)  # Each user has 8 training targets.
    with patch.object(loop, "sparse_table", return_value=None) if dense else nullcontext():
        trainer = loop.Trainer(settings, data, torch.device("cpu"))
    assert trainer.step  # Making it sends the first weights to all ranks.
    before = sent()
    trainer.train_epoch(1)
    megabytes = (sent() - before) / STEPS / 1e6
    distributed.on_rank_zero(lambda: save_weights(weights, snapshot(trainer.model)))
    return megabytes


def compare(items: int, folder: Path) -> None:
    with distributed.process_group():
        mine, theirs = (train(items, folder / str(dense), dense=dense) for dense in (False, True))
        if distributed.rank():
            return
    train(items, folder / "alone")
    together, alone = load_file(folder / "False"), load_file(folder / "alone")
    apart = float((together["item_embedding.weight"] - alone["item_embedding.weight"]).abs().max())
    work = f"A step of {BATCH:,} targets, {items:,} items; the table is within {apart:.0e} of one rank's"
    cells = f"{mine:,.1f} MB", f"the whole table: {theirs:,.0f} MB", f"{mine / theirs:.3f}x"
    met = mine <= MOST_SHARE * theirs and apart < ROUNDING
    print(HEADER, row(work, *cells, f"at most {MOST_SHARE}x", met), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000)
    items = parser.parse_args().items
    if "RANK" in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            compare(items, Path(folder))
    else:
        torchrun = "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"
        loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        sys.exit(subprocess.run([sys.executable, *torchrun, *sys.argv], env=loopback).returncode)


if __name__ == "__main__":
    main()

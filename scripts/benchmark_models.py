"""What a model's additions cost: its training time beside that of the model it builds on.

    python scripts/benchmark_models.py M2Rec Mamba4Rec --dataset amazon-beauty [--set KEY=VALUE]...
    python scripts/benchmark_models.py STARRec,seen_offset=true STARRec --dataset amazon-beauty

The models take turns on the same sample of windows, and each one's fastest turn is scaled to an epoch.
"""

import argparse

import numpy as np
import torch

from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.runs.folder import user_layers
from recbole_ext.tasks import resolve

TARGETS, TURNS = 16_000, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="the last is the peer")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    options = parser.parse_args()
    trainers, scales = [], []
    for model in options.models:
        name, *own = model.split(",")
        layers = user_layers(assignments=[*options.assignments, *own])
        settings = resolve([*layers, {"model": name, "dataset": options.dataset}])
        trainer = Trainer(settings, load_dataset(settings), torch.device("cpu"))
        whole = trainer.epochs.windows[np.random.default_rng(0).permutation(len(trainer.epochs.windows))]
        trainer.epochs.windows = whole[whole.n_targets.cumsum() <= TARGETS]
        trainers.append(trainer)
        scales.append(whole.n_targets.sum() / trainer.epochs.windows.n_targets.sum())
    turns = [[trainer.train_epoch(turn + 1)["train_seconds"] for trainer in trainers] for turn in range(TURNS)]
    epochs = np.min(turns, axis=0) * scales
    for model, seconds in zip(options.models[:-1], epochs, strict=False):
        peer = f"{options.models[-1]}: {epochs[-1]:.1f} s"
        print(f"| {model} | {options.dataset} | {seconds:.1f} s | {peer} | {seconds / epochs[-1]:.2f}x |")


if __name__ == "__main__":
    main()

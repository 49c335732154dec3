"""The time of one recommendation from a run, and M2Rec's inference time beside SASRec's.

    python scripts/benchmark_serving.py [RUN] [--lengths 50 200 1000] [--batch 32]

The two models are untrained, and M2Rec has no text. They take turns to score a catalogue of Beauty's size.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmarks.generated import generated
from benchmarks.timing import figure, seconds

import recbole_ext
from recbole_ext.data.dataset import Dataset
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.interface import Scorer, build_model
from recbole_ext.next_item.service.recommender import Recommender
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import resolve

HISTORIES, TURNS, ITEMS = 500, 9, 12_101
DEPTH = {"M2Rec": "num_layers", "SASRec": "n_layers"}


def latency(folder: Path) -> None:
    """On random users' whole histories. The first call loads the weights and kernels, and is reported apart."""
    run, data = recbole_ext.load(folder, device="cpu"), Run.open(folder).data(Dataset)
    assert isinstance(run, Recommender), "The run should be of a next-item model."
    users = np.random.default_rng(0).integers(1, data.n_users, HISTORIES + 1)
    histories = [[data.item_tokens[item] for item in data.items[data.events_of(user)] if item] for user in users]
    first, *times = (1000 * seconds(partial(run.recommend, history)) for history in histories)
    settings, (median, slow) = Run.open(folder).settings(), np.percentile(times, [50, 99])
    print("| `recommend(history)` | Median | 99th percentile | First call | Target |\n|---|---|---|---|---|")
    cells = " | ".join(f"{figure(value)} ms" for value in (median, slow, first))
    target = "under 5 ms" if settings["dataset"] == "amazon-beauty" else ""
    print(f"| {settings['model']}, {settings['dataset']} | {cells} | {target} |\n")


def scorer(model: str, length: int, depth: int | None) -> tuple[int, Scorer]:
    """With its number of layers."""
    options = {"MAX_ITEM_LIST_LENGTH": length, "use_text": False} | ({DEPTH[model]: depth} if depth else {})
    settings = resolve([{"model": model, "dataset": "generated"}, options])
    data = generated(np.full(10, 10), ITEMS)
    return settings[DEPTH[model]], build_model(settings, data, torch.device("cpu")).eval().scorer()


@torch.no_grad()
def inference(length: int, size: int, depth: int | None) -> None:
    depths, scorers = zip(*(scorer(model, length, depth) for model in DEPTH), strict=True)
    histories = np.random.default_rng(0).integers(1, ITEMS, (size, length)).tolist()
    turns = [[seconds(partial(each, Batch.of_histories(histories))) for each in scorers] for _ in range(TURNS + 1)]
    mine, theirs = 1000 * np.median(turns[1:], axis=0)
    cells = f"{figure(mine)} ms | {figure(theirs)} ms | {mine / theirs - 1:+.0%}"
    print(f"| {length:,} | {size} | {depths[0]} and {depths[1]} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path, help="a next-item run; without it, only the models are compared")
    parser.add_argument("--lengths", nargs="*", type=int, default=[50, 200, 1000])
    parser.add_argument("--batch", type=int, default=32, help="histories in a batch")
    options = parser.parse_args()
    if options.run:
        latency(options.run)
    print("| Length | Histories | Layers | M2Rec | SASRec | M2Rec's time (paper: -20%) |\n|---|---|---|---|---|---|")
    for depth in (None, 2):  # Their defaults, then the same.
        for length in options.lengths:
            for size in (1, options.batch):
                inference(length, size, depth)


if __name__ == "__main__":
    main()

"""One MRFF round with clients in batches, beside one client at a time.

python scripts/benchmark_federated.py --dataset NAME
"""

import argparse

import torch

from recbole_ext.config.settings import resolve
from recbole_ext.data.loading import load_dataset
from recbole_ext.federated.job import build_federation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", required=True)
    settings = resolve([{"model": "MRFF", "dataset": parser.parse_args().dataset}])
    data, seconds = load_dataset(settings), []
    for size in (settings["clients_at_once"], 1):
        federation = build_federation(settings | {"clients_at_once": size}, data, torch.device("cpu"))
        seconds.append(min(federation.train_round(round_)["train_seconds"] for round_ in (1, 2)))
    batched, single = seconds
    print(
        f"| {data.n_users - 1:,} clients | {batched:.2f} s | one at a time: {single:.1f} s | {single / batched:.1f}x |"
    )


if __name__ == "__main__":
    main()

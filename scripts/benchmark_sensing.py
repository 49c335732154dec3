"""A FedAli round beside a FedAvg round, clustering included.

python scripts/benchmark_sensing.py --dataset dsads [--set preset=paper]

They take turns, and each one's fastest round after the first counts.
"""

import argparse

import torch

from recbole_ext.federated.job import local_federation
from recbole_ext.runs.folder import user_layers
from recbole_ext.sensing.data.loading import load_samples
from recbole_ext.tasks import resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    federations = []
    for model in ("FedAli", "FedAvg"):
        settings = resolve([*user_layers(assignments=arguments.set), {"model": model, "dataset": arguments.dataset}])
        data = load_samples(settings)
        federations.append(local_federation(settings, data, torch.device("cpu")))
    rounds = [[each.train_round(round_) for each in federations] for round_ in range(1, arguments.turns + 2)]
    ours, theirs = (min(turn[side]["train_seconds"] for turn in rounds[1:]) for side in (0, 1))
    upload = rounds[0][0]["bytes_up"] / rounds[0][1]["bytes_up"]
    print(
        f"| {rounds[0][0]['clients']} clients | {ours:.1f} s | {theirs:.1f} s | {ours / theirs:.2f}x | {upload:.2f}x |"
    )


if __name__ == "__main__":
    main()

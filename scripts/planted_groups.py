"""Does MRFF's gate recover planted user groups, and do uploads give a user's group away?

python scripts/planted_groups.py [--rounds 100] [--seeds 3]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from benchmarks.synthetic import planted_groups, write_log
from sklearn.metrics import adjusted_rand_score

from recbole_ext.ctr.averaging import MEMBERSHIP
from recbole_ext.ctr.data import load_clicks
from recbole_ext.data.dataset import Split
from recbole_ext.federated.job import local_federation
from recbole_ext.federated.rounds import Federation
from recbole_ext.tasks import resolve

USERS, GROUPS = 200, 4
SETTINGS = {"past_labels": False, "embedding_size": 16, "dropout_prob": 0.1, "eval_args": {"split": {"RS": [8, 1, 1]}}}
VARIANTS: dict[str, dict[str, Any]] = {
    "The default": {},
    "`gate_centring: false`": {"gate_centring": False},
    "`routing: straight_through`": {"routing": "straight_through"},
    "`routing: random`": {"routing": "random"},
}


def guessed_groups(federation: Federation, noise: float) -> float:
    """How often the first block's group follows from an upload's weights alone: the nearest group's, as broadcast."""
    cast(Any, federation.settings)["laplace_noise"] = noise
    names = [name for name in federation.server if name.startswith("blocks.0.group_ffn")]
    known = torch.cat([federation.server[name].flatten(1) for name in names], 1)
    strategy, private = cast(Any, federation.strategy), federation.engine.snapshot()
    upload, _ = strategy.upload(strategy.broadcast(federation.server, 0), np.arange(USERS), private)
    groups = upload.metadata["groups"][:, 0]
    sent = known[groups] + torch.cat([upload.updates[name].flatten(1) for name in names], 1)
    return (torch.cdist(sent, known).argmin(1) == groups).float().mean().item()


def trained(folder: str, rounds: int, **options: object) -> tuple[Federation, dict[str, Any]]:
    """With the last round's entry in the history."""
    settings = resolve([SETTINGS, {"model": "MRFF", "dataset": "groups", "data_path": folder}, options])
    torch.manual_seed(settings["seed"])
    federation = local_federation(settings, load_clicks(settings), torch.device("cpu"))
    return federation, [federation.train_round(round_ + 1) for round_ in range(rounds)][-1]


def measures(federation: Federation, last: dict[str, Any]) -> list[float]:
    """The adjusted Rand index and the largest group in each of the two blocks, the switching, and the test AUC."""
    truth, auc = np.arange(USERS) * GROUPS // USERS, federation.strategy.score(federation.reports(Split.TEST))["auc"]
    indices = [adjusted_rand_score(truth, found) for found in federation.engine.snapshot()[MEMBERSHIP].T]
    return [*indices, *map(max, last["group_shares"]), last["group_switching"], auc]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| MRFF | Adjusted Rand index | Largest group | Switching | Test AUC |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "groups"), planted_groups(USERS, GROUPS), "label")
        for name, changes in VARIANTS.items():
            runs = (trained(folder, options.rounds, seed=seed + 1, **changes) for seed in range(options.seeds))
            means = np.mean([measures(*run) for run in runs], axis=0)
            print("| {} | {:.2f}, {:.2f} | {:.0%}, {:.0%} | {:.0%} | {:.3f} |".format(name, *means), flush=True)
        federation, _ = trained(folder, options.rounds, routing="random", server_adam=False)
    guesses = ", ".join(f"{guessed_groups(federation, noise):.0%} at {noise}" for noise in (0, 0.1, 0.5))
    print(f"\nUsers whose group follows from their upload, by laplace_noise: {guesses}")


if __name__ == "__main__":
    main()

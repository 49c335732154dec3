"""Does MRFF's gate recover planted user groups, and do uploads give a user's group away?

python scripts/planted_groups.py [--rounds 150]
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from benchmarks.synthetic import planted_groups, write_log
from sklearn.metrics import adjusted_rand_score

from recbole_ext.config.settings import resolve
from recbole_ext.ctr.features import load_clicks
from recbole_ext.ctr.group_averaging import MEMBERSHIP
from recbole_ext.data.dataset import Part
from recbole_ext.federated.job import local_federation
from recbole_ext.federated.rounds import Federation

USERS, GROUPS = 200, 4
SETTINGS = {"past_labels": False, "embedding_size": 16, "dropout_prob": 0.1, "eval_args": {"split": {"RS": [8, 1, 1]}}}


def guessed_groups(federation: Federation, noise: float) -> float:
    """How often the first block's group follows from an upload's weights alone: the nearest group's, as broadcast."""
    cast(Any, federation.settings)["laplace_noise"] = noise
    names, right = [name for name in federation.server if name.startswith("blocks.0.group_ffn")], []
    known = torch.cat([federation.server[name].flatten(1) for name in names], 1)
    for upload in federation.engine.train(federation.strategy.broadcast(federation.server, 0), np.arange(USERS)):
        groups = upload.metadata["groups"][:, 0]
        sent = known[groups] + torch.cat([upload.updates[name].flatten(1) for name in names], 1)
        right.append(torch.cdist(sent, known).argmin(1) == groups)
    return torch.cat(right).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=150)
    rounds, truth = parser.parse_args().rounds, np.arange(USERS) * GROUPS // USERS
    print("| Routing | server_adam | Rand index | Largest group | Switching | AUC | Guessed at noise 0, 0.1, 0.5 |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "groups"), planted_groups(USERS, GROUPS), "label")
        for routing, server_adam in itertools.product(("gate", "straight_through", "random"), (False, True)):
            settings = resolve(
                [
                    SETTINGS,
                    {
                        "model": "MRFF",
                        "dataset": "groups",
                        "data_path": folder,
                        "routing": routing,
                        "server_adam": server_adam,
                    },
                ]
            )
            torch.manual_seed(settings["seed"])
            federation = local_federation(settings, load_clicks(settings), torch.device("cpu"))
            last = [federation.train_round(round_ + 1) for round_ in range(rounds)][-1]
            cells = [
                ", ".join(f"{adjusted_rand_score(truth, found):.2f}" for found in federation.server[MEMBERSHIP].T),
                ", ".join(f"{max(shares):.0%}" for shares in last["group_shares"]),
                f"{last['group_switching']:.0%}",
                f"{federation.strategy.score(federation.reports(Part.TEST))['auc']:.3f}",
                ", ".join(f"{guessed_groups(federation, noise):.0%}" for noise in (0, 0.1, 0.5) if not server_adam),
            ]
            print(f"| `{routing}` | {server_adam} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

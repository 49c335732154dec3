"""An MRFF round with clients in batches, and with one client at a time."""

import torch

from recbole_ext.ctr.data import load_clicks
from recbole_ext.federated.job import local_federation
from recbole_ext.tasks import resolve

SAMPLED_CLIENTS = 300


def round_seconds(dataset: str, device: str = "cpu") -> tuple[int, float, float]:
    """The clients, and the fastest of three rounds each way. One at a time is scaled up from a random sample."""
    settings = resolve([{"model": "MRFF", "dataset": dataset}])
    data = load_clicks(settings)

    def fastest(changes: dict[str, float]) -> tuple[float, int]:
        federation = local_federation(settings | changes, data, torch.device(device))
        return min((entry["train_seconds"], entry["clients"]) for entry in map(federation.train_round, (1, 2, 3)))

    batched, clients = fastest({})
    single, sampled = fastest({"clients_at_once": 1, "client_fraction": min(1, SAMPLED_CLIENTS / clients)})
    return clients, batched, single * clients / sampled

"""The control with no communication: clients share their initial weights, and nothing after."""

from recbole_ext.federated.sensing.fedavg import FedAvg


class LocalOnly(FedAvg):
    has_global = False

    def is_shared(self, name: str) -> bool:
        return False

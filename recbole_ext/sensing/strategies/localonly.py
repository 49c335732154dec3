"""The control with no communication: clients share their initial weights, and nothing after."""

from recbole_ext.sensing.strategies.fedavg import FedAvg


class LocalOnly(FedAvg):
    has_global = False

    def is_shared(self, name: str) -> bool:
        return False

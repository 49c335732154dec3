"""The control with no communication: clients share their initial weights, and nothing after."""

from recbole_ext.sensing.strategies.fedavg import FedAvg


class LocalOnly(FedAvg):
    """A lower bound for the federated strategies."""

    has_global = False

    def is_shared(self, name: str) -> bool:
        return False

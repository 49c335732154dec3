"""FedPer (Arivazhagan et al., arXiv 1912.00818): the encoder is averaged, and the head stays private."""

from recbole_ext.sensing.strategies.fedavg import FedAvg


class FedPer(FedAvg):
    """FedAvg with a personal head."""

    has_global = False

    def is_shared(self, name: str) -> bool:
        return not name.startswith("head.")

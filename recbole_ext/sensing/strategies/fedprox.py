"""FedProx (Li et al., MLSys 2020): FedAvg with a proximal term."""

from torch.nn.utils import parameters_to_vector

from recbole_ext.config.kinds import NonNegative
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import ClientContext, FedAvg, Penalty


class FedProxSettings(SensingSettings):
    """properties/model/FedProx.yaml has the defaults."""

    proximal_weight: NonNegative


class FedProx(FedAvg):
    """The proximal term is the squared distance from the server's weights."""

    Settings = FedProxSettings
    settings: FedProxSettings

    def penalty(self, context: ClientContext) -> Penalty:
        weights, mu = list(self.model.parameters()), self.settings["proximal_weight"]
        server = parameters_to_vector(weights).detach()
        return lambda features, rows: mu / 2 * (parameters_to_vector(weights) - server).square().sum()

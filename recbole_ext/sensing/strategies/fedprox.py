"""FedProx (Li et al., MLSys 2020): FedAvg with a pull towards the server's weights."""

from torch.nn.utils import parameters_to_vector

from recbole_ext.sensing.strategies.fedavg import ClientContext, FedAvg, Penalty


class FedProx(FedAvg):
    def penalty(self, context: ClientContext) -> Penalty:
        weights, mu = list(self.network.parameters()), self.settings["proximal_weight"]
        server = parameters_to_vector(weights).detach()
        return lambda features, rows: mu / 2 * (parameters_to_vector(weights) - server).square().sum()

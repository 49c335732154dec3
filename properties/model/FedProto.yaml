# A client uploads its classes' mean features and their counts. The first round has no penalty, where the code of
# FedAli's authors has random targets.

prototype_weight: 1.0
server_adam: false              # The server has no weights.

prototype_weight: 1.0
server_adam: false              # The server has no weights.

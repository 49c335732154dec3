server_adam: false              # The server has no weights.

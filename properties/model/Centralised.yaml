server_adam: false              # There is only one client.

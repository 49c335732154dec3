# One client has all samples, and a round is one epoch.

server_adam: false              # There is only one client.

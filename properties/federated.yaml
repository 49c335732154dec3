# What all federated models share.
preset: ~                       # paper: the paper's own settings, from the folder `preset`.
rounds: 100
stopping_step: 20
client_fraction: 1.0            # The share of clients asked in each round.
client_dropout: 0.0             # The chance that a client who is asked does not answer.
clients_at_once: 64             # Clients computed together along a tensor axis. Changes only speed and memory.

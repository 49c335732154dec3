# What all federated models share.
preset: ~                       # paper: the paper's own settings, from preset/paper.yaml.
rounds: 100
stopping_step: 20
client_fraction: 1.0            # The share of clients asked in each round.
client_dropout: 0.0             # The chance that a client who is asked does not answer.
clients_at_once: 64             # Clients computed together along a tensor axis. Changes only speed and memory.

laplace_noise: 0.0              # The MRFF paper's noise on uploads, by its scale. This is no privacy guarantee.
clip_update: ~                  # Each client cuts its upload to this L2 norm.
noise_multiplier: 0.0           # With clip_update: the server adds Gaussian noise of this times that norm to its sums.
privacy_delta: 1e-5

# What all federated models share.
preset: ~                       # paper: the paper's own settings, from the folder `preset`.
rounds: 100
stopping_step: 20
rounds_per_checkpoint: 1        # More saves time if clients hold much state. A resumed run repeats the unsaved rounds.
client_fraction: 1.0            # The fraction of clients that are sampled in each round.
client_dropout: 0.0             # The probability that a sampled client does not answer.
clients_at_once: 64             # Only click clients are computed together, this many at a time; sensing clients run
                                # one by one. It changes only speed and memory.

engine: local                   # local: all clients in this process. flower: through Flower's ServerApp and ClientApp.
flower_address: ~               # HOST:PORT of a SuperLink with real sites. ~ starts one, and its nodes, on loopback.
flower_sites: 2                 # How many nodes to start, or to wait for.
flower_timeout: 900             # Seconds to wait for a site's answer, or for the sites to join.
flower_certificates: ~          # The SuperLink's CA. ~ uses plain HTTP on loopback. Elsewhere it trusts SSL_CERT_FILE,
                                # SSL_CERT_DIR or else certifi's bundle, and not the system's store.
flower_insecure: false          # Allow plain HTTP to an address that is not loopback.

# What all sensing models share. A model's file is applied on top of this.
rounds: 120
eval_step: 10
stopping_step: 0
clients_at_once: 1
valid_metric: mean              # Or personalization, generalization or global.
mean_of: [personalization, generalization]  # Every model has these two, so `mean` is the same score for all.
metric_decimal_place: 2

partition: auto                 # auto: subject x position x device where the data has those, else dirichlet.
n_clients: 20                   # This setting and the next three define a Dirichlet partition.
dirichlet_alpha: 0.1
min_client_samples: 40
partition_seed: 2020            # Separate from `seed`, so that all runs have the same clients.
test_share: 0.3                 # The last fraction of each client's samples of each class is for testing.
valid_share: 0.1                # The last fraction of the remaining samples is for validation.
holdout_subjects: ~             # A list of names. Their clients never train, and are scored as unseen.
holdout_positions: ~
holdout_devices: ~

laplace_noise: 0.0              # The scale of Laplace noise on uploads. It gives no privacy guarantee.
clip_update: ~                  # Each client clips its change of the shared weights to this L2 norm.
noise_multiplier: 0.0           # The server adds Gaussian noise to its sums, with standard deviation this x clip_update.
privacy_delta: 1e-5             # The delta at which epsilon is reported. docs/privacy.md has the guarantee.

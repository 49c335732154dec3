# What FedAli and its baselines share. A model's file is applied on top of this.
rounds: 60
eval_step: 5
stopping_step: 0
clients_at_once: 1
valid_metric: mean              # personalization, generalization, global; or the mean of those that the model has.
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

hidden_size: 64
inner_size: 128
head_size: 128
n_layers: 2
n_heads: 2
patch_size: ~                   # In time steps or pixels. ~ cuts a window into 8 patches, and an image by image_patches.
image_patches: 4                # The number of patches along an image's longer side.
dropout_prob: 0.1
drop_path: 0.0                  # Stochastic depth. The probability rises from 0 to this value in the last block.

local_epochs: 2
train_batch_size: 64
learning_rate: 0.003            # For Adam, whose state is reset in every round.

pretrain_epochs: 0              # Epochs of training as a masked autoencoder, before the first round.
pretrain_dataset: ~             # The data set to pre-train on. ~ pools the training samples of this data set.
pretrain_learning_rate: 0.0003
mask_ratio: 0.6

laplace_noise: 0.0              # The scale of Laplace noise on uploads. It gives no privacy guarantee.
clip_update: ~                  # Each client clips its change of the shared weights to this L2 norm.
noise_multiplier: 0.0           # The server adds Gaussian noise to its sums, with standard deviation this x clip_update.
privacy_delta: 1e-5             # The delta at which epsilon is reported. docs/privacy.md has the guarantee.

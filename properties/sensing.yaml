# What FedAli and its baselines share. A model's file is applied on top of this.
rounds: 60
eval_step: 5
stopping_step: 0
clients_at_once: 1
valid_metric: mean              # personalization, generalization, global; or the mean of those that the model has.
metric_decimal_place: 2

partition: auto                 # auto: subject x position x device where the data has those, else dirichlet.
n_clients: 20                   # This and the next three shape a Dirichlet partition.
dirichlet_alpha: 0.1
min_client_samples: 40
partition_seed: 2020            # Apart from `seed`, so all runs share the clients.
test_share: 0.3                 # The last share of each client's samples of each class.
valid_share: 0.1                # The last share of the rest.
holdout_subjects: ~             # Names. Their clients never train, and are scored as unseen.
holdout_positions: ~
holdout_devices: ~

hidden_size: 64
inner_size: 128
head_size: 128
n_layers: 2
n_heads: 2
patch_size: ~                   # Steps or pixels a side. ~ cuts a window into 8 patches, and an image by the next.
image_patches: 4                # Along an image's longer side.
dropout_prob: 0.1
drop_path: 0.0                  # In the last block. It rises to that from 0.

local_epochs: 2
train_batch_size: 64
learning_rate: 0.003            # Of an Adam that is new in every round.

pretrain_epochs: 0              # Of a masked autoencoder, before the first round.
pretrain_dataset: ~             # Whose training samples it reads. ~ pools those of this data set.
pretrain_learning_rate: 0.0003
mask_ratio: 0.6

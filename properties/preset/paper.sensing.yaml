# FedAli's settings as published (arXiv 2411.10595), for it and for its baselines.
rounds: 200
local_epochs: 5
train_batch_size: 64
learning_rate: 0.0001
hidden_size: 192
inner_size: 384
head_size: 1024
n_layers: 6
n_heads: 3
image_patches: 8
dropout_prob: 0.3
drop_path: 0.3
prototypes: 2048
prototype_decay: 0.999

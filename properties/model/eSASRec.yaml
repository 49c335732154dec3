# Positions count from the window's end. The paper trains on each user's latest window, and recx on every event.

# The published settings for Amazon Beauty.
hidden_size: 64
inner_size: 256
n_layers: 1
n_heads: 1
dropout_prob: 0.2
uniform_negatives: 256
adam_beta2: 0.98
train_batch_size: 768           # About the paper's 128 users.
epochs: 200
stopping_step: 50
layer_norm_eps: 1e-5

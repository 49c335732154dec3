# Its filter reads later items, so it trains on prefixes, and an epoch is tens of times slower. The paper also trains on
# an empty history for each user, and recx does not.

# The published settings for Amazon Beauty.
hidden_size: 64
n_layers: 2
n_heads: 1
hidden_dropout_prob: 0.5
attn_dropout_prob: 0.5
filter_weight: 0.7              # The paper's α: the share of the filter, against attention.
low_frequencies: 5              # The paper's c. The low-pass keeps the bins 0 to c/2.
learning_rate: 0.0005
train_batch_size: 256
epochs: 200

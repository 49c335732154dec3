# RecBole's version drops the oldest item when it predicts, and never trains on a user's last training item. Ours does
# neither.

hidden_size: 64
inner_size: 256
n_layers: 2
n_heads: 2
hidden_dropout_prob: 0.2
attn_dropout_prob: 0.2
hidden_act: gelu
mask_ratio: 0.2
ft_ratio: 0.2                   # The share of windows in which only the last item is masked.
learning_rate: 0.002
stopping_step: 30               # An epoch masks only a fifth of the items, so progress per epoch is slow.
block_cross_domain: false       # A control: no attention between domains when scoring.

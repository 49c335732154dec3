# It has the authors' form, but it reverses real items and not padded slots, and each branch reads its own gate. It is
# not causal, so it trains on prefixes.

hidden_size: 64
num_layers: 1
dropout_prob: 0.3
gate_dropout_prob: 0.2
unflipped_items: 5              # The latest items, which keep their order in the reversed branch.
learning_rate: 0.002
d_state: 32
d_conv: 4
expand: 2
scan_kernel: auto               # Or one of the forms in docs/gpu.md. Changes only speed and rounding.
mamba_init: recbole

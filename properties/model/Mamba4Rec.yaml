# The block's parameters have the names and shapes of the package `mamba-ssm`, which is not required. The published code
# of Mamba recommenders draws all linear weights anew and sets all biases to zero, inside Mamba too, so every step size
# starts near 0.69. That is `mamba_init: recbole`.

hidden_size: 64
num_layers: 1
dropout_prob: 0.3
learning_rate: 0.002
d_state: 32
d_conv: 4
expand: 2
scan_kernel: auto               # Or one of the forms in docs/gpu.md. Changes only speed and rounding.
mamba_init: recbole             # Initial weights. recbole: as in the authors' code. package: as in mamba-ssm.

# It has the authors' normalisation, summed over real earlier items only. Their code also sums over padding and later
# items.

hidden_size: 128
inner_size: 256
n_layers: 2
n_heads: 8
hidden_dropout_prob: 0.2
hidden_act: gelu
scan_kernel: auto               # Or one of the forms in docs/gpu.md. Changes only speed and rounding.

# It adds three things to Mamba4Rec: a learned Fourier filter along the history, frozen item text, and a gate that mixes
# the text in. The paper's exact form is `filter_mode: circular`, `text_in_items: false` and `text_components: null`.
# Its candidates then have no text.
#
# The circular filter gives the next item nearly as much weight as the current one, so it must train on prefixes.
# `causal` is the same low-pass kernel without the wrap-around, and trains in one pass. `channel` mixes nothing across
# positions. `time` is our extension: a damped Fourier sum over real time, and an embedding of each gap. Only `time` can
# capture daily or weekly cycles. It never sees the target's time, and needs `--times` with `recommend --history`.
#
# In the authors' code the id embedding overwrites the gated sum, so the text and the gate get no gradient. That code
# also looks text up for a batch's first row only, and does not pass one layer's output to the next.

hidden_size: 64
num_layers: 1
dropout_prob: 0.3
learning_rate: 0.002
d_state: 32
d_conv: 4
expand: 2
scan_kernel: auto               # Or one of the forms in docs/gpu.md. Changes only speed and rounding.
mamba_init: recbole

filter_mode: causal             # causal; circular (the paper's); channel (the released code's); time; none.
filter_cutoff: 0.1              # The highest frequency kept, in cycles per event. 0.5 keeps all.
time_periods: [1, 7, 30, 365]   # Days, for filter_mode time.
scan_norm: true                 # The layer norm after the scan, as in the paper's figure.

use_text: true                  # false turns off both uses of text below.
text_in_items: true             # Item vector = id vector + projected text, for inputs and candidates.
text_fusion: output             # Where the gate mixes text in: output (the paper's), input (the code's), or none.
text_gate: scalar               # scalar: two learned numbers. position: they vary by position. fixed: both 1/2.

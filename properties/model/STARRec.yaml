# Mamba runs beside an attention layer whose logits mix dot products with a thresholded cosine similarity between items.
# Two learned weights combine the branches, and a dense mixture of experts follows. A diversity loss pushes the routing
# to be balanced and close to one-hot. Attention makes the model quadratic in the length of a history. The paper is
# reported to use 4 heads, 8 experts and a learning rate of 0.001.
#
# The authors' code has no attention mask, so its scores depend on the padding. It normalises the similarity along the
# sequence, leaves its one gate uninitialised, feeds all Mamba layers the same input, and has no diversity loss. recx
# follows the paper in these points. It follows the code in its output gate and in softmax cross-entropy, where the
# paper states a binary loss.

hidden_size: 64
n_layers: 1
n_heads: 2
dropout_prob: 0.5
attn_dropout_prob: 0.5
learning_rate: 0.002
position_embedding: false

use_mamba: true
d_state: 32
d_conv: 4
expand: 2
scan_kernel: auto               # Or one of the forms in docs/gpu.md. Changes only speed and rounding.
mamba_init: recbole             # Initial weights. recbole: as in the authors' code. package: as in mamba-ssm.

use_attention: true
causal_attention: true          # false masks only padding, and trains on prefixes.
output_gate: true
similarity: paper               # paper: a gate per head. code: one gate, on both sides. none.
similarity_threshold: 0.0       # Cosine similarities below it are replaced by 0.01. -1 turns it off.
similarity_scale: false         # Learn a scale of the similarity for each head.

feed_forward: experts           # experts; dense: one layer of the same size; none.
n_experts: 4
diversity_weight: 0.01

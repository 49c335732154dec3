# It is RecBole's SASRec on packed sequences. A test checks that the two give the same scores from the same weights.

hidden_size: 64
inner_size: 256
n_layers: 2
n_heads: 2
hidden_dropout_prob: 0.5
attn_dropout_prob: 0.5
hidden_act: gelu
learning_rate: 0.002
block_cross_domain: false       # A control: no attention between domains when scoring.

TITLE_FIELD: movie_title
dropout_prob: 0.2
attn_dropout_prob: 0.2

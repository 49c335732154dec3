MAX_ITEM_LIST_LENGTH: 200
dropout_prob: 0.2
attn_dropout_prob: 0.2

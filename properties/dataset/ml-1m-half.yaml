MAX_ITEM_LIST_LENGTH: 200
dropout_prob: 0.2
attn_dropout_prob: 0.2

catalogue:
  summary: Users 1 to 2,999 of MovieLens 1M, in the publisher's row order
  credit: GroupLens, University of Minnesota; Harper and Konstan (TiiS 2015)
  terms: Research use, with acknowledgement. No commercial use or redistribution without permission.
  format: movielens
  urls: [https://files.grouplens.org/datasets/movielens/ml-1m.zip]
  where: [user_id<3000]
  counts: {users: 2999, items: 3615, interactions: 487650}

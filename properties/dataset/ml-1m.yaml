MAX_ITEM_LIST_LENGTH: 200
dropout_prob: 0.2
attn_dropout_prob: 0.2

catalogue:
  summary: MovieLens 1M ratings, unfiltered, with titles, genres and user attributes
  credit: GroupLens, University of Minnesota; Harper and Konstan (TiiS 2015)
  terms: Research use, with acknowledgement. No commercial use or redistribution without permission.
  format: movielens
  urls: [https://files.grouplens.org/datasets/movielens/ml-1m.zip]
  counts: {users: 6040, items: 3706, interactions: 1000209}

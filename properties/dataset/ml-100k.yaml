TITLE_FIELD: movie_title
dropout_prob: 0.2
attn_dropout_prob: 0.2
text_fields: [movie_title, class]
normalize_all: true             # As in RecBole's own file for this set.
threshold: {rating: 4}          # For click models.
embed_item_id: true

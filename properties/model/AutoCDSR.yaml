# The penalty is the share of attention that crosses domains, before dropout, averaged over layers, heads and positions.
# Prediction is the backbone's own. At each step the penalty's weight λ is computed from the cosine c between the
# gradients of the two losses. While c stays near 0, the default gives about 0.037. It jumps to 1 if the penalty grows
# beyond 0.158 of the recommendation loss. The paper gives no K. The preference of the authors' code gives (1 - 2c) / (2
# - c), and `mgda` gives 1.
#
# λ is clipped to [0, 1], since a negative weight would reward cross-domain attention. It is solved on normalised
# gradients and applied to the raw losses, as in the authors' code, so no Pareto guarantee holds. The controls are a
# fixed weight, `penalty`, `permute_domains`, `corrupt_domains`, and `block_cross_domain` in `recx evaluate`.

backbone: SASRec                # Or BERT4Rec. That model's file gives the sizes and the other defaults.
penalty_weight: pareto          # pareto (the preference-aware Pareto step), mgda, or a fixed number.
penalty_warmup: 0               # The number of first epochs without the penalty. The paper has no warm-up.
preference_count: 5             # K: the preference vectors lie at the angles kπ/2K.
preference_index: 1             # The chosen k, as in the paper. ~ means K, as in the authors' code, which has K = 2.
pareto_item_table: false        # Include the item embeddings' gradients in the cosine similarity.
pareto_rescale: false           # Multiply the weight by the ratio of the gradients' norms. This is unstable.
penalty: domains                # Or, as controls, random_pairs or entropy.

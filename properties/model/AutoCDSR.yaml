backbone: SASRec                # Or BERT4Rec. That model's file gives the sizes and the other defaults.
penalty_weight: pareto          # pareto (the preference-aware Pareto step), mgda, or a fixed number.
penalty_warmup: 0               # The number of first epochs without the penalty. The paper has no warm-up.
preference_count: 5             # K: the preference vectors lie at the angles kπ/2K.
preference_index: 1             # The chosen k, as in the paper. ~ means K, as in the authors' code, which has K = 2.
pareto_item_table: false        # Include the item embeddings' gradients in the cosine similarity.
pareto_rescale: false           # Multiply the weight by the ratio of the gradients' norms. This is unstable.
penalty: domains                # Or, as controls, random_pairs or entropy.

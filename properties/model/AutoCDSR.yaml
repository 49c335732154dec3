backbone: SASRec                # Or BERT4Rec. That model's file gives the sizes and the other defaults.
penalty_weight: pareto          # pareto (the preference-aware Pareto step), mgda, or a fixed number.
penalty_warmup: 0               # The number of first epochs without the penalty. The paper has no warm-up.
preference_count: 2             # K: the preference vectors lie at the angles kπ/2K.
preference_index: ~             # The chosen k. ~ means K, which favours recommendation. The paper has 1.
pareto_item_table: false        # Include the item embeddings' gradients in the cosine similarity.
pareto_rescale: false           # Multiply the weight by the ratio of the gradients' norms. This is unstable.
penalty: domains                # Or, as controls, random_pairs or entropy.

backbone: SASRec                # Or BERT4Rec. That model's file gives the sizes and the other defaults.
penalty_weight: pareto          # pareto: the preference-aware step. mgda. Or a fixed number.
penalty_warmup: 0               # Epochs without the penalty at first. Ours; the paper has none.
preference_count: 2             # K: the preference vectors lie at the angles kπ/2K.
preference_index: ~             # The chosen k. ~ means K, which favours recommendation. The paper has 1.
pareto_item_table: false        # Let the item table's gradients count in the cosine.
pareto_rescale: false           # Multiply the weight by the ratio of the gradients' lengths. Unstable.
penalty: domains                # Or, as controls, random_pairs or entropy.

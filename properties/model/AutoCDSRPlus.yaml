backbone: SASRec                # These seven are as in AutoCDSR.yaml.
penalty_weight: pareto
penalty_warmup: 0
preference_count: 5
preference_index: 1
pareto_item_table: false
pareto_rescale: false
bottleneck_tokens: 4            # The paper's T.
bottleneck: per_position        # On SASRec: per_position trains in one pass, and per_sequence on prefixes.
bottleneck_mean: true           # Average the tokens over the streams. false keeps the streams fully separate.
shared_layers: 0                # Unrestricted layers after the streams. The authors' code has 3.

# Each domain's items are a separate stream. The streams exchange information only through learned tokens, which are
# averaged after each layer, so transfer needs two layers. The penalty is the attention from items to tokens. The cost
# grows with the number of domains times the number of tokens.
#
# Tokens that read a whole history would leak later items. So with `per_position`, which is our extension, each position
# has its own tokens. On BERT4Rec a masked item joins every stream, so its domain stays hidden. In `recommend
# --history`, each item takes its most frequent domain.
#
# The authors' code has separate weights for two domains, three unrestricted layers that bypass the bottleneck, and an
# in-batch contrastive loss. Ours shares weights, so that its size matches the backbone's, and has a softmax over dot
# products. Their code is not licensed for commercial use, and recx contains none of it.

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

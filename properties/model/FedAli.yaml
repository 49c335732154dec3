# It puts an ALP (alignment with prototypes) layer into each transformer block, or one on the features of another
# network. A client uploads its weights and its local prototype banks. Sinkhorn balances the use of prototypes over a
# batch, so a prediction would depend on the other samples. The main scores therefore match by cosine, and
# `test_sinkhorn` has the paper's matching on shuffled batches of 32. `alp_beta: 0` leaves only the scaling of tokens to
# unit length.
#
# The authors' code selects its round on test data, and its statistics include test data. Its HART mixes the windows of
# a batch, which are ordered by class. Several tokens that match one prototype overwrite each other, an empty cluster
# shrinks the bank, and pre-training does not update the banks. recx does none of this. The paper does not give its
# ViT's sizes or its partition of CIFAR, so we chose our own. With other than six channels, HART embeds all channels
# together.

prototypes: 64                  # The number of prototypes in the first block. Each later block has half as many.
alp_beta: 0.2                   # The weight of the prototype when it is mixed with a token.
alp_rescale: false              # A control: give ALP's output the length √width, in place of 1.
prototype_decay: 0.95           # The decay of the banks' exponential moving average. 1 freezes them.
                                # Short runs need less than the paper's 0.999, or the banks stay random.
matching: sinkhorn              # In training. Or cosine, with which a token ignores the rest of its batch.
score_matching: cosine          # In the main scores. `recx predict` always uses cosine. Or sinkhorn, as in the paper.
sinkhorn_epsilon: 0.05
sinkhorn_iterations: 3
fused_sinkhorn: true            # Use recx's faster Sinkhorn. false uses POT. Changes only speed.
bank_update: soft               # soft: a prototype takes its best tokens. hard: a token picks its best prototype.
use_glu: true
inference_bank: local           # Or global.
keep_local_bank: false          # true: a client does not reset its bank to the server's in each round.
bank_merge: kmeans              # How the server merges the banks. Or average, which averages them row by row.
                                # noise_multiplier needs average.

prototypes: 64                  # In the first block. Each later block has half as many.
alp_beta: 0.2                   # The prototype's share of a token.
prototype_decay: 0.95           # Short runs need less than the paper's 0.999, or the banks stay random. 1 freezes them.
matching: sinkhorn              # Or cosine, with which a sample ignores its batch.
sinkhorn_epsilon: 0.05
sinkhorn_iterations: 3
fused_sinkhorn: true            # On the CPU, take POT's steps in place. false calls POT there too. Changes only speed.
bank_update: soft               # soft: a prototype takes its best tokens. hard: a token picks its best prototype.
use_glu: true
inference_bank: local           # Or global.
keep_local_bank: false          # true: a client does not reset its bank to the server's in each round.
bank_merge: kmeans              # Or average, row by row.

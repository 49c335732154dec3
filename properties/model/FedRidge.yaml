# Fixed random convolutions, as in ROCKET, turn a sample into 2,304 features. Each client sends the sums that a ridge
# regression on them needs, which is 21 MB, once. The server's solution therefore equals the centralised one, whatever
# the partition. Validation also chooses the scale of the probabilities.

ridge_kernels: 768              # Each gives three features. For images, a quarter as many are applied in four regions.
ridge_penalty: auto             # λ for standardised features, for each training sample. auto: validation chooses.
personal_weight: auto           # How many more times a client's own samples count in its model. auto: the same.
rounds: 1
eval_step: 1
clients_at_once: 128

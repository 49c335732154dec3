ridge_kernels: 768              # Each gives three features. For images, a quarter as many are applied in four regions.
ridge_penalty: auto             # λ for standardised features, for each training sample. auto: validation chooses.
personal_weight: auto           # How many more times a client's own samples count in its model. auto: the same.
rounds: 1
eval_step: 1
clients_at_once: 128

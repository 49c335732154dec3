# Chosen on Amazon Beauty's validation cases, with seen items masked, for STARRec. It uses no item text.
learner: adamw
learning_rate: 0.003
weight_decay: 0.2
weight_average: 0.99
softmax_samples: 2048
n_experts: 2
mask_seen: true
epochs: 48
eval_step: 4
stopping_step: 3

# Chosen on Amazon Beauty's validation cases, with seen items masked, for STARRec. It uses no item text.
# It takes about a quarter of the time of `tuned`.
learner: adamw
learning_rate: 0.008
lr_schedule: cosine
lr_warmup_epochs: 1
weight_decay: 0.5
weight_decay_epochs: 3.5
weight_average: 0.99
softmax_samples: sampled
uniform_negatives: ~
random_windows: true
seen_offset: true
blend: learned
n_experts: 2
mask_seen: auto
epochs: 20
eval_step: 4
stopping_step: 3

# What a network gets on a served log with no flag. As a preset, it gives a benchmark's network the same.
# The fixed values were chosen on the validation cases of Online Retail, Ta-Feng and Globo.
blend: learned
mask_seen: auto
epochs: auto
train_days: auto
train_batch_size: auto
learner: adamw
learning_rate: 0.005
lr_schedule: cosine
lr_warmup_epochs: 0.2
weight_decay: 0.5
weight_decay_epochs: 3.5
random_windows: true
softmax_samples: sampled
uniform_negatives: ~
stopping_step: 4
seen_offset: auto
repeat_term: auto
trend_term: auto
side_features: auto

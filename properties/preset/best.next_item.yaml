# Chosen on Amazon Beauty's validation cases, with seen items masked, for STARRec.
# It is `quick` with item text and columns, a ridge regression in the blend, twice the hidden size and half the epochs.
learner: adamw
learning_rate: 0.005
lr_schedule: cosine
lr_warmup_epochs: 1
weight_decay: 0.6
weight_decay_epochs: 3.5
weight_average: 0.99
softmax_samples: sampled
uniform_negatives: ~
random_windows: true
seen_offset: true
blend: learned
blend_ridge_items: 20000
n_experts: 2
mask_seen: auto
epochs: 10
eval_step: 2
stopping_step: 3
use_text: true
text_encoder: sentence-transformers/all-MiniLM-L6-v2
text_fields: [title, categories, brand]  # The quoted scores are without descriptions.
hidden_size: 128
side_features: auto

# Chosen on Amazon Beauty's validation cases, with seen items masked, for STARRec. It is `tuned` with item text, twice as wide.
learner: adamw
learning_rate: 0.003
weight_decay: 0.2
weight_average: 0.99
softmax_samples: 2048
n_experts: 2
mask_seen: true
epochs: 12
eval_step: 2
stopping_step: 3
use_text: true
text_encoder: sentence-transformers/all-MiniLM-L6-v2
hidden_size: 128

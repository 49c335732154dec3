# The published model measures time from the event that it predicts, which tells it whether a new session has begun.
# recx measures from the latest event. Under `use_target_time`, `recommend` uses the present time. The paper trains on
# each user's latest window, and counts a batch in users. recx trains on every event.

# The published settings for MovieLens, with a larger hidden size. Its window there is 200.
hidden_size: 64
n_layers: 2
n_heads: 1
head_size: ~                    # ~ means hidden_size / n_heads.
dropout_prob: 0.2
time_bias: true                 # A bias by the time between two events. It is left out for data with no times.
use_target_time: false          # Measure that time from the event that is predicted, as in the paper.
cosine_temperature: 0.05
uniform_negatives: 128
learner: adamw
adam_beta2: 0.98
layer_norm_eps: 1e-6

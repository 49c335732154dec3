# MRFF's settings as published (arXiv 2412.16969), for it and for its baselines.
rounds: 500
stopping_step: 0
learning_rate: 0.1
private_learning_rate: ~
server_adam: false
valid_metric: AUC
gate_learning_rate: ~
gate_centring: false
past_labels: false

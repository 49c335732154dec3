# What `recx tune` searches: the task's settings that the model has, then the model's own.
next_item:
  learning_rate: {low: 0.0003, high: 0.01, log: true}
  hidden_size: [32, 64, 128]
  dropout_prob: {low: 0.1, high: 0.6, step: 0.1}
  hidden_dropout_prob: {low: 0.1, high: 0.6, step: 0.1}
  attn_dropout_prob: {low: 0.1, high: 0.6, step: 0.1}
  n_layers: [1, 2]
  num_layers: [1, 2]
STARRec: {n_heads: [1, 2, 4], n_experts: [2, 4, 8]}
Mamba4Rec: {d_state: [16, 32]}
M2Rec: {d_state: [16, 32], filter_cutoff: [0.05, 0.1, 0.2, 0.5], text_scale: {low: 0.5, high: 6.0, log: true}}
SASRec: {n_heads: [1, 2, 4]}
BERT4Rec: {mask_ratio: {low: 0.1, high: 0.6, step: 0.1}}
AutoCDSR: {n_heads: [1, 2, 4], penalty_warmup: [0, 4, 8]}
AutoCDSRPlus: {bottleneck_tokens: [1, 2, 4], penalty_warmup: [0, 4, 8]}

ctr:
  learning_rate: {low: 0.001, high: 0.1, log: true}
  private_learning_rate: {low: 0.00003, high: 0.01, log: true}
  dropout_prob: {low: 0.1, high: 0.5, step: 0.1}
  embedding_size: [4, 8, 16]
MRFF: {n_groups: [2, 4, 6, 8], balance_weight: [0.001, 0.01, 0.1]}

sensing:
  learning_rate: {low: 0.0003, high: 0.01, log: true}
  dropout_prob: {low: 0.0, high: 0.3, step: 0.1}
  local_epochs: [1, 2, 5]
FedAli: {alp_beta: [0.1, 0.2, 0.5], prototypes: [32, 64, 256], prototype_decay: [0.9, 0.95, 0.999]}
FedProx: {proximal_weight: {low: 0.001, high: 1.0, log: true}}
MOON: {contrast_weight: {low: 0.1, high: 10.0, log: true}}
FedProto: {prototype_weight: {low: 0.1, high: 10.0, log: true}}
FedPAC: {prototype_weight: {low: 0.1, high: 10.0, log: true}}

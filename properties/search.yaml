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
HSTU: {n_heads: [1, 2, 4], n_layers: [2, 4, 8], cosine_temperature: [0.05, 0.1]}
eSASRec: {n_heads: [1, 2, 4], inner_size: [64, 128, 256]}
BSARec: {filter_weight: [0.1, 0.3, 0.5, 0.7, 0.9], low_frequencies: [1, 3, 5, 7, 9], n_heads: [1, 2, 4]}
RecentPop: {recent_days: [1, 3, 7, 14, 30, 90, 365]}
PersonalPop: {own_half_life: [~, 1, 2, 4, 8, 16, 32], recent_days: [1, 7, 30, 365]}
Trending: {trend_half_life: [15m, 1h, 4h, 1d, 3d, 7d, 14d, 30d, 90d, 365d]}
TIFUKNN:
  tifu_neighbours: [100, 300, 900]
  tifu_basket_decay: [0.7, 0.9, 1.0]
  tifu_group_decay: [0.5, 0.7, 0.9]
  tifu_groups: [3, 7]
  tifu_alpha: [0.1, 0.3, 0.5, 0.7, 0.9]
ItemKNN: {knn_neighbours: [50, 200, 1000], knn_shrink: [0, 10, 50, 200], knn_decay: [0.5, 0.7, 0.9, 1.0]}
EASE: {ease_penalty: {low: 10.0, high: 3000.0, log: true}, ease_decay: [0.5, 0.7, 0.9, 1.0]}
PCTM:
  pctm_window: [3, 10, 20]
  pctm_distance: [sqrt, inverse, geometric]
  pctm_prior: [50, 150, 500, 1500, 5000, 15000, 50000]
  pctm_decay: {low: 0.4, high: 0.9, step: 0.1}
  pctm_head: [~, 7]
  pctm_popularity: [-0.4, -0.2, -0.04, 0.0]

ctr:
  learning_rate: {low: 0.001, high: 0.1, log: true}
  private_learning_rate: {low: 0.00003, high: 0.01, log: true}
  dropout_prob: {low: 0.1, high: 0.5, step: 0.1}
  embedding_size: [4, 8, 16]
MRFF: {n_groups: [2, 4, 6, 8], balance_weight: [0.001, 0.01, 0.1]}

sensing:                        # Not local_epochs or rounds: every model does the same local work.
  learning_rate: {low: 0.001, high: 0.03, log: true}
  local_learning_rate: {low: 0.01, high: 0.2, log: true}
  dropout_prob: {low: 0.0, high: 0.3, step: 0.1}
FedAli: {alp_beta: [0.1, 0.2, 0.5], prototypes: [32, 64, 256], prototype_decay: [0.9, 0.95, 0.999]}
FedProx: {proximal_weight: {low: 0.001, high: 1.0, log: true}}
FedRidge: {ridge_kernels: [384, 768, 1536]}
Ditto: {proximal_weight: {low: 0.01, high: 3.0, log: true}}
MOON: {contrast_weight: {low: 0.1, high: 10.0, log: true}}
FedProto: {prototype_weight: {low: 0.1, high: 10.0, log: true}}
FedPAC: {prototype_weight: {low: 0.1, high: 10.0, log: true}}

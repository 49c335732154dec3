model: SASRec
dataset: shop
seed: 1
device: auto
use_gpu: true
reproducibility: true
show_progress: true
tensorboard: false
checkpoint_dir: runs
data_path: /tmp/data
offline: false
encoding: utf-8
field_separator: null
seq_separator: ' '
USER_ID_FIELD: user_id
ITEM_ID_FIELD: item_id
TIME_FIELD: timestamp
TITLE_FIELD: title
DOMAIN_FIELD: domain
LIST_SUFFIX: _list
benchmark_filename: null
tie_order: file
tie_seed: 2020
normalize_all: false
rm_dup_inter: null
val_interval: null
load_col:
  inter:
  - '*'
filter_inter_by_user_or_item: true
user_inter_num_interval: null
item_inter_num_interval: null
text_fields:
- title
- categories
- brand
- description
text_encoder: BAAI/bge-large-en-v1.5
text_vectors: null
text_components: 256
shuffle_text: false
randomise_times: false
time_scale: null
permute_domains: false
corrupt_domains: 0.0
holdout_items: 0.0
control_seed: 2020
single_domain: null
MAX_ITEM_LIST_LENGTH: 4
epochs: 1
train_batch_size: 2048
train_mode: auto
shuffle: true
learner: adamw
learning_rate: 0.003
weight_decay: 0.2
weight_average: 0.99
clip_grad_norm:
  max_norm: null
  norm_type: 2.0
eval_step: 4
stopping_step: 3
precision: float32
refit: false
eval_args:
  split:
    LS: valid_and_test
  group_by: user
  order: TO
  mode:
    valid: full
    test: full
mask_seen: true
candidates: domain
sampler: distinct
eval_seed: 2020
metrics:
- Recall
- MRR
- NDCG
- Hit
- Precision
topk:
- 10
valid_metric: NDCG@10
tail_ratio: 0.1
metric_decimal_place: 6
eval_batch_size: 4096
preset: tuned
loss_type: CE
softmax_samples: 2048
layer_norm_eps: 1.0e-12
initializer_range: 0.02
embedding_noise: 0.0
use_text: false
text_scale: 3.0
text_learning_rate: null
id_dropout: 0.0
hidden_size: 4
inner_size: 4
n_layers: 2
n_heads: 2
hidden_dropout_prob: 0.5
attn_dropout_prob: 0.5
hidden_act: gelu
block_cross_domain: false

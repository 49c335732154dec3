# The paper's circular filter must be trained on prefixes. That is affordable where histories are short.
title: M2Rec's circular filter on Amazon Beauty, beside the causal one and none
datasets: [amazon-beauty]
seeds: [1, 2, 3]
protocol: full
metric: [ndcg@10, hit@10]
settings:
  model: M2Rec
  use_text: false
  learning_rate: 0.004
  lr_warmup_epochs: 2
  weight_average: 0.99
  softmax_samples: 2048
  precision: bf16
  eval_step: 3
  stopping_step: 2
proposed: circular
variants:
  no filter: {filter_mode: none}
  causal:
  circular: {filter_mode: circular}

# docs/results.md says how to prepare the data.
title: AutoCDSR's claim on its authors' cut of KuaiRand-1K
datasets: [kuairand-1k-music]
seeds: [1, 2, 3]
metric: [ndcg@10, recall@10]
# The best of six tries for SASRec on validation cases, with weight_average added and one epoch fewer.
settings:
  eval_args: {split: {US: part}, mode: uni100}
  valid_cases: 5000
  test_cases: 20000
  hidden_size: 32
  inner_size: 64
  hidden_dropout_prob: 0.1
  attn_dropout_prob: 0.1
  softmax_samples: 2048
  learner: adamw
  learning_rate: 0.01
  weight_decay: 0.2
  weight_average: 0.99
  epochs: 4
variants:
  SASRec:
  AutoCDSR:
  AutoCDSRPlus: {bottleneck_tokens: 1, penalty_warmup: 2}
  Permuted domains: {like: AutoCDSR, permute_domains: true}
  Domain 9 alone: {like: SASRec, single_domain: "9"}
  # This domain has an eighth of the events, so its epochs are short.
  Domain 4 alone: {like: SASRec, single_domain: "4", epochs: 24, eval_step: 3, stopping_step: 3}

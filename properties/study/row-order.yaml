title: What the order of tied events is worth on half of MovieLens 1M
datasets:
  RecBole's order: {dataset: ml-1m-half, tie_order: recbole}
  shuffled ties: {dataset: ml-1m-half, tie_order: shuffle}
seeds: [1, 2, 3]
protocol: full
metric: [ndcg@10, hit@10]
settings:
  user_inter_num_interval: "[5,inf)"
  item_inter_num_interval: "[5,inf)"
variants:
  PCTM:
  Mamba4Rec:  # As in m2rec-verdict.
    learning_rate: 0.004
    lr_warmup_epochs: 2
    weight_average: 0.99
    precision: bf16
    eval_step: 3
    stopping_step: 2

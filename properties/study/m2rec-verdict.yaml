title: M2Rec's claim on half of MovieLens 1M, with tied events in RecBole's order
datasets:
  ml-1m-half: {tie_order: recbole}
seeds: [1, 2, 3]
protocol: full
metric: [ndcg@10, hit@10]
settings:
  user_inter_num_interval: "[5,inf)"
  item_inter_num_interval: "[5,inf)"
  learning_rate: 0.004
  lr_warmup_epochs: 2
  weight_average: 0.99
  precision: bf16
  eval_step: 3
  stopping_step: 2
proposed: M2Rec
variants:
  Mamba4Rec:
  M2Rec: {text_encoder: sentence-transformers/all-MiniLM-L6-v2, text_in_items: false, text_components: ~}
  SASRec: {hidden_dropout_prob: 0.2}

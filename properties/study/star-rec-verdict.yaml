title: STAR-Rec's claim on Amazon Beauty, at the paper's sizes and under its protocol
datasets: [amazon-beauty]
seeds: [1, 2, 3]
protocol: pop100_recbole
metric: [ndcg@10, recall@10]
# No model is tuned. All have the same optimiser, and stop when pop100 on the validation cases stops improving.
settings:
  eval_args: {mode: pop100}
  sampler: recbole
  learning_rate: 0.004
  lr_warmup_epochs: 2
  weight_average: 0.99
  softmax_samples: 2048
  precision: bf16
  eval_step: 3
  stopping_step: 3
proposed: STARRec
variants:
  STARRec: {n_heads: 4, n_experts: 8}
  SASRec:
  Mamba4Rec:
  LinRec: {hidden_size: 64, n_heads: 2, hidden_dropout_prob: 0.5}  # SASRec's sizes.
  no Mamba: {like: STARRec, use_mamba: false}
  SIGMA:  # It trains on prefixes, and takes longer than all the others together.

title: STAR-Rec's claim on Amazon Beauty, at the paper's sizes and under its protocol
datasets: [amazon-beauty]
seeds: [1, 2, 3]
protocol: pop100_recbole
metric: [ndcg@10, recall@10]
settings:
  eval_args: {mode: pop100}
  sampler: recbole
  learner: adamw
  weight_decay: 0.1
  learning_rate: 0.005
  lr_schedule: cosine
  lr_warmup_epochs: 1
  softmax_samples: 2048
  epochs: 20
  eval_step: 4
tune: 4                         # Every model tries the same four points.
proposed: STARRec
variants:
  STARRec:
    n_heads: 4
    n_experts: 8
    space: &grid {learning_rate: [0.005, 0.015], dropout_prob: [0.3, 0.5]}
  SASRec: {space: {learning_rate: [0.005, 0.015], hidden_dropout_prob: [0.3, 0.5]}}
  SIGMA: {space: *grid}         # It trains on prefixes, and takes longer than all the others together.
  no Mamba: {like: STARRec, use_mamba: false}

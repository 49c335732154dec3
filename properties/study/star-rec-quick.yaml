title: STAR-Rec's claim, at a small scale
datasets: [amazon-beauty]
seeds: [1, 2, 3]
protocol: pop100_recbole
settings:
  learner: adamw
  learning_rate: 0.003
  weight_decay: 0.2
  weight_average: 0.99
  softmax_samples: 2048
  mask_seen: true
  epochs: 20
  eval_step: 4
  stopping_step: 3
variants:
  STARRec: {n_experts: 2}
  SASRec:
  Mamba4Rec:
  no Mamba: {model: STARRec, n_experts: 2, use_mamba: false}
  Pop: {epochs: 1}

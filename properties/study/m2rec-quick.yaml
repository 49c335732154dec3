title: M2Rec's claim, at a small scale
datasets: [amazon-beauty]
seeds: [1, 2, 3]
protocol: full
settings:
  model: M2Rec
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
  Mamba4Rec: {model: Mamba4Rec}
  the paper's fusion:
    text_encoder: sentence-transformers/all-MiniLM-L6-v2
    text_in_items: false
    text_components: ~

title: FedAli's claim on dsads, with 2 and 20 local epochs
# Six clients train: two subjects at three positions. So few are affordable with 20 local epochs.
# All variants train equally long, because 96 validation samples are too noisy for early stopping.
datasets:
  2 local epochs: &common
    dataset: dsads
    holdout_subjects: ["3", "4", "5", "6", "7", "8"]
    holdout_positions: [left_arm, left_leg]
    local_epochs: 2
    rounds: 720
    eval_step: 20
  20 local epochs: {<<: *common, local_epochs: 20, rounds: 320, eval_step: 4}
seeds: [1, 2, 3]
metric: [generalization, personalization, global, unseen_generalization]
settings:                       # A small transformer, trained as in the paper.
  model: FedAli
  network: transformer
  n_layers: 2
  derived_channels: false
  server_adam: false
  learning_rate: 0.003
  lr_decay_round: ~
  label_smoothing: 0.0
  train_batch_size: 64
  mean_of: [personalization, generalization, global]
proposed: FedAli
variants:
  FedAvg: {model: FedAvg}
  FedAli: &paper {score_matching: sinkhorn}
  normalisation only: {<<: *paper, alp_beta: 0}
  rescaled: {<<: *paper, alp_rescale: true}

title: FedAli's claim, at a small scale
datasets:
  dsads: {holdout_positions: left_leg}
seeds: [1, 2, 3]
metric: generalization
settings: {rounds: 20, eval_step: 10}
variants:
  FedAvg:
  FedAli:
  normalisation only: {model: FedAli, alp_beta: 0}

title: FedAli's claim on dsads, with 2 and 20 local epochs
datasets:
  2 local epochs: &common
    {dataset: dsads, holdout_subjects: ["5", "6", "7", "8"], local_epochs: 2, rounds: 200, eval_step: 10, stopping_step: 20}
  20 local epochs: {<<: *common, local_epochs: 20, rounds: 60, eval_step: 2, stopping_step: 4}
seeds: [1, 2, 3]
metric: [generalization, personalization, global, unseen_generalization]
settings: {model: FedAli}
proposed: FedAli
variants:
  FedAvg: {model: FedAvg}
  FedAli:
  normalisation only: {alp_beta: 0}
  rescaled: {alp_rescale: true}

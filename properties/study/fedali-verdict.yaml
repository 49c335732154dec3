title: FedAli's claim on WISDM, beside the paper's baselines and FedRidge
datasets: [wisdm]
seeds: [1, 2, 3]
metric: [generalization, personalization]
tune: 3                         # Each method tries three values of its main setting.
proposed: FedAli
variants:
  FedAvg: &small                # A small transformer. As in the paper, clients run Adam and the server averages.
    network: transformer
    n_layers: 2
    derived_channels: false
    server_adam: false
    local_epochs: 2
    train_batch_size: 64
    rounds: 20
    baseline: false
    space: {learning_rate: [0.003, 0.01, 0.03]}
  FedAli: {<<: *small, space: {alp_beta: [0.1, 0.2, 0.5]}}
  FedProx: {<<: *small, space: {proximal_weight: [0.002, 0.02, 0.2]}}
  MOON: {<<: *small, space: {contrast_weight: [0.1, 1.0, 5.0]}}
  FedPer: *small
  FedProto: {<<: *small, space: {prototype_weight: [0.1, 1.0, 5.0]}}
  # Its head is trained at ten times the learning rate, and does badly at 0.01.
  FedPAC: {<<: *small, learning_rate: 0.003, space: {prototype_weight: [0.1, 1.0, 5.0]}}
  FedRidge:
  normalisation only: {like: FedAli, alp_beta: 0}

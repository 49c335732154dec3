# Which model suits some sensor windows or images? Name them with --dataset.
title: Which model to use? FedRidge, four federated networks, and clients that learn alone
seeds: [1, 2, 3]
jobs: 2
variants:
  FedRidge:
  FedAvg: &network {baseline: false}
  FedAli: *network
  FedPer: *network
  Ditto: *network
  LocalOnly: *network
metric: [personalization, generalization]
proposed: FedAli
advice: true

# For unseen clients, run it again with, say, --dataset realworld --set holdout_positions=head and another --output.
title: FedAli's claim, with the paper's sizes and all controls
datasets: [hhar, realworld, combined, cifar10, cifar100]
seeds: [1, 2, 3]
metric: generalization
settings: {model: FedAli, preset: paper}
variants:
  FedAvg: {model: FedAvg}
  FedAli:
  FedProx: {model: FedProx}
  MOON: {model: MOON}
  SCAFFOLD: {model: SCAFFOLD}
  Ditto: {model: Ditto}
  FedPer: {model: FedPer}
  FedProto: {model: FedProto}
  FedPAC: {model: FedPAC}
  LocalOnly: {model: LocalOnly}
  Centralised: {model: Centralised}
  FedAvg with as many parameters: {model: FedAvg, inner_size: 576}
  normalisation only: {alp_beta: 0}
  rescaled: {alp_rescale: true}
  frozen banks: {prototype_decay: 1}
  no gate: {use_glu: false}
  cosine matching: {matching: cosine}
  averaged banks: {bank_merge: average}
  the global bank at inference: {inference_bank: global}
  FedAvg pre-trained: {model: FedAvg, pretrain_epochs: 100}
  FedAli pre-trained: {pretrain_epochs: 100}

title: MRFF's claim on KuaiSAR-R, with the paper's settings and 500 rounds
datasets: [kuaisar-r]
seeds: [1, 2, 3]
metric: [auc, logloss, recalibrated_logloss]
settings: {model: MRFF, preset: paper, eval_step: 10, rounds_per_checkpoint: 50}
proposed: MRFF
variants:
  FedSASRec: {model: FedSASRec}
  MRFF:
  random groups: {routing: random}
  no groups: {n_groups: 0, public_ffns: 1}

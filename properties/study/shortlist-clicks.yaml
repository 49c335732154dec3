# Which model suits a log with click labels? Name it with --dataset. Every click study has the click-rate baseline too.
title: Which model to use? Four federated click models, and each user's click rate
seeds: [1, 2, 3]
jobs: 2
variants:
  FedNCF:
  FedSASRec:
  FedHSTU:
  MRFF:
metric: [logloss, auc]
proposed: MRFF
advice: true

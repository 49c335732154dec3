title: MRFF beside FedSASRec on KuaiSAR-R, with recx's defaults
datasets: [kuaisar-r]
seeds: [1, 2, 3]
metric: [auc, logloss]
settings: {model: MRFF}
proposed: MRFF
variants:
  FedSASRec: {model: FedSASRec}
  MRFF:
  random groups: {like: MRFF, routing: random}

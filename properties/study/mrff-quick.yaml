# Name any other data set with labels by --dataset.
title: MRFF's claim, at a small scale
datasets: [kuaisar-r]
seeds: [1, 2, 3]
settings: {preset: paper, rounds: 30, eval_step: 3}
variants:
  FedSASRec:
  MRFF:

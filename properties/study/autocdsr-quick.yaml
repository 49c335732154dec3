# Name any other data set with domains by --dataset.
title: AutoCDSR's claim, at a small scale
datasets: [amazon-food-home]
seeds: [1, 2, 3]
settings: {softmax_samples: 2048, learning_rate: 0.004, epochs: 12, eval_step: 2}
variants:
  SASRec:
  AutoCDSR:

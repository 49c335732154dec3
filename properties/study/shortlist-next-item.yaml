# Which model suits a log? Name it with --dataset.
title: Which model to use? Six simple rules and counting models, and two blended networks
seeds: [1, 2, 3]
jobs: 2
settings: {mask_seen: auto, refit: false}
variants:
  PersonalPop:
  Trending:
  TIFUKNN:
  ItemKNN:
  EASE:
  PCTM:
  SASRec: {preset: auto}
  STARRec: {preset: auto}
metric: [ndcg@10, recall@10]
proposed: STARRec
advice: true

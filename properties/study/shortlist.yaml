# Which model suits a log? Name it with --dataset.
title: Which model to use? Four counting models, and two networks that are blended with PCTM
seeds: [1, 2, 3]
jobs: 2
settings: {mask_seen: auto}
variants:
  RecentPop:
  ItemKNN:
  EASE:
  PCTM:
  # Both networks have the preset, with its blend. Its schedule is shortened, so that six runs take minutes.
  SASRec: {preset: tuned, epochs: 20, eval_step: 10}
  STARRec: {preset: tuned, epochs: 20, eval_step: 10}
metric: [ndcg@10, recall@10]
proposed: STARRec
advice: true

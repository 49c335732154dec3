title: How much of the presets' gain on Amazon Beauty remains under a split by time
datasets:
  By time: {dataset: amazon-beauty, eval_args: {split: {TS: [0.8, 0.1, 0.1]}}}
  Last item: {dataset: amazon-beauty}
seeds: [1, 2, 3]
metric: [ndcg@10, recall@10]
settings: {mask_seen: true}
variants:
  tuned without the blend: {model: STARRec, preset: tuned, blend: ~}
  tuned: {model: STARRec, preset: tuned}
  best: {model: STARRec, preset: best}
  PCTM:

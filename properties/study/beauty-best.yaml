title: The shipped presets on Amazon Beauty, for STARRec and SASRec
datasets: [amazon-beauty]
seeds: [1, 2, 3]
metric: [ndcg@10, recall@10]
variants:
  STARRec, best: {model: STARRec, preset: best}
  SASRec, best: {model: SASRec, preset: best}
  STARRec, tuned: {model: STARRec, preset: tuned}
  SASRec, tuned: {model: SASRec, preset: tuned}

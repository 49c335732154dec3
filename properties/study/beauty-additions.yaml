title: What each addition of the preset `quick` gives on Amazon Beauty
datasets: [amazon-beauty]
seeds: [1, 2, 3]
settings: {preset: quick, seen_offset: false, blend: ~, lr_schedule: constant, lr_warmup_epochs: 0}
variants:
  STARRec, none: {model: STARRec}
  STARRec, offset: {model: STARRec, seen_offset: true}
  STARRec, blend: {model: STARRec, blend: PCTM}
  STARRec, schedule: {model: STARRec, lr_schedule: cosine, lr_warmup_epochs: 1}
  STARRec, all: {model: STARRec, seen_offset: true, blend: PCTM, lr_schedule: cosine, lr_warmup_epochs: 1}
  SASRec, none: {model: SASRec}
  SASRec, offset: {model: SASRec, seen_offset: true}
  SASRec, blend: {model: SASRec, blend: PCTM}
  SASRec, schedule: {model: SASRec, lr_schedule: cosine, lr_warmup_epochs: 1}
  SASRec, all: {model: SASRec, seen_offset: true, blend: PCTM, lr_schedule: cosine, lr_warmup_epochs: 1}

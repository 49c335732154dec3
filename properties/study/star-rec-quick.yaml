title: STAR-Rec's claim, at a small scale
datasets: [amazon-beauty]
seeds: [1, 2, 3]
protocol: pop100_recbole
settings: {preset: tuned, preset_version: 1, epochs: 20}
variants:
  STARRec:
  SASRec:
  Mamba4Rec:
  no Mamba: {model: STARRec, use_mamba: false}
  Pop: {epochs: 1}

title: The shipped presets on Amazon Beauty
datasets: [amazon-beauty]
seeds: [1, 2, 3]
settings: {model: STARRec}
variants:
  ids only: {preset: tuned, epochs: 20}
  with text: {preset: best}

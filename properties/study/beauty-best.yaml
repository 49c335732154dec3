title: The shipped presets on Amazon Beauty
datasets: [amazon-beauty]
seeds: [1, 2, 3]
settings: {model: STARRec}
variants:
  ids only: {preset: tuned}
  quick: {preset: quick}
  with text: {preset: best}
  with text and fit_validation: {preset: best, fit_validation: true}

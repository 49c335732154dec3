catalogue:
  summary: HHAR and RealWorld as one set of nine activities
  credit: Stisen et al. (SenSys 2015); Sztyler and Stuckenschmidt (PerCom 2016)
  terms: Those of hhar (CC BY 4.0) and of realworld (no licence is known).
  format: combined
  urls:
    - https://archive.ics.uci.edu/ml/machine-learning-databases/00344/Activity%20recognition%20exp.zip
    - http://wifo5-14.informatik.uni-mannheim.de/sensor/dataset/realworld2016/realworld2016_dataset.zip
  counts: {subjects: 24, classes: 9}

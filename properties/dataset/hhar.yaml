catalogue:
  summary: HHAR's phones, six activities of nine people on four phone models
  credit: Stisen et al. (SenSys 2015)
  terms: CC BY 4.0 at the UCI repository; confirm there before redistributing.
  format: hhar
  urls:
    - https://archive.ics.uci.edu/ml/machine-learning-databases/00344/Activity%20recognition%20exp.zip
  counts: {subjects: 9, classes: 6}

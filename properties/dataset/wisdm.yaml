catalogue:
  summary: WISDM's 18 activities of 51 people, each with a phone and a watch
  credit: Weiss, Yoneda and Hayajneh (IEEE Access 2019)
  terms: CC BY 4.0 at the UCI repository; confirm there before redistributing.
  format: wisdm
  urls:
    - https://archive.ics.uci.edu/static/public/507/wisdm+smartphone+and+smartwatch+activity+and+biometrics+dataset.zip
  counts: {subjects: 51, positions: 2, classes: 18}

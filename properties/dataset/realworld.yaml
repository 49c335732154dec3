catalogue:
  summary: RealWorld 2016, eight activities of 15 people at seven body positions
  credit: Sztyler and Stuckenschmidt (PerCom 2016)
  terms: No licence is known. Cite the paper, and ask its authors before redistributing.
  format: realworld
  urls:
    - http://wifo5-14.informatik.uni-mannheim.de/sensor/dataset/realworld2016/realworld2016_dataset.zip
  counts: {subjects: 15, positions: 7, classes: 8}

catalogue:
  summary: Daily and Sports Activities, 19 activities of eight people at five body positions
  credit: Altun, Barshan and Tunçel (Pattern Recognition 2010)
  terms: CC BY 4.0 at the UCI repository; confirm there before redistributing.
  format: dsads
  urls:
    - https://archive.ics.uci.edu/static/public/256/daily+and+sports+activities.zip
  counts: {subjects: 8, positions: 5, classes: 19}

catalogue:
  summary: HAPT's six basic activities of 30 people, with a phone at the waist
  credit: Reyes-Ortiz, Oneto, Samà, Parra and Anguita (Neurocomputing 2015)
  terms: Its README requires citation and prohibits commercial use.
  format: hapt
  urls:
    - https://archive.ics.uci.edu/static/public/341/smartphone+based+recognition+of+human+activities+and+postural+transitions.zip
  counts: {subjects: 30, classes: 6}

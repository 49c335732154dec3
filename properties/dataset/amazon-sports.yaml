catalogue:
  summary: Amazon Sports and Outdoors reviews of 2014, 5-core, with item text
  credit: McAuley, Targett, Shi and van den Hengel (SIGIR 2015); He and McAuley (WWW 2016)
  terms: No licence is known. Offered for research, with citation.
  format: amazon
  urls:
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Sports_and_Outdoors_5.json.gz
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/meta_Sports_and_Outdoors.json.gz
  counts: {users: 35598, items: 18357, interactions: 296337}

catalogue:
  summary: Amazon Beauty reviews of 2014, 5-core, with item text
  credit: McAuley, Targett, Shi and van den Hengel (SIGIR 2015); He and McAuley (WWW 2016)
  terms: No licence is known. Offered for research, with citation.
  format: amazon
  urls:
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Beauty_5.json.gz
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/meta_Beauty.json.gz
  counts: {users: 22363, items: 12101, interactions: 198502}

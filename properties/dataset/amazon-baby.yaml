catalogue:
  summary: Amazon Baby reviews of 2014, 5-core, with item text
  credit: McAuley, Targett, Shi and van den Hengel (SIGIR 2015); He and McAuley (WWW 2016)
  terms: No licence is known. Offered for research, with citation.
  format: amazon
  urls:
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Baby_5.json.gz
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/meta_Baby.json.gz
  counts: {users: 19445, items: 7050, interactions: 160792}

catalogue:
  summary: Amazon Toys and Games reviews of 2014, 5-core, with item text
  credit: McAuley, Targett, Shi and van den Hengel (SIGIR 2015); He and McAuley (WWW 2016)
  terms: No licence is known. Offered for research, with citation.
  format: amazon
  urls:
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Toys_and_Games_5.json.gz
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/meta_Toys_and_Games.json.gz

catalogue:
  summary: Amazon's Grocery and Home & Kitchen reviews of 2014, 5-core, as two domains
  credit: McAuley, Targett, Shi and van den Hengel (SIGIR 2015); He and McAuley (WWW 2016)
  terms: No licence is known. Offered for research, with citation.
  format: amazon
  urls:
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Grocery_and_Gourmet_Food_5.json.gz
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Home_and_Kitchen_5.json.gz

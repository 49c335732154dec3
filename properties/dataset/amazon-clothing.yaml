catalogue:
  summary: Amazon Clothing Shoes and Jewelry reviews of 2014, 5-core, with item text
  credit: McAuley, Targett, Shi and van den Hengel (SIGIR 2015); He and McAuley (WWW 2016)
  terms: No licence is known. Offered for research, with citation.
  format: amazon
  urls:
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Clothing_Shoes_and_Jewelry_5.json.gz
    - https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/meta_Clothing_Shoes_and_Jewelry.json.gz

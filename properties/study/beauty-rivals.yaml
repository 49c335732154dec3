title: Counting models and neural rivals on Amazon Beauty
datasets: [amazon-beauty]
seeds: [1, 2, 3]
settings: {mask_seen: true}
variants:
  PCTM:
  PCTM as published: {model: PCTM, pctm_prior: 11250, pctm_popularity: -0.04, fit_validation: true}
  EASE:
  ItemKNN:
  eSASRec: {valid_metric: Recall@10}
  HSTU: {dropout_prob: 0.5}
  BSARec: {valid_metric: NDCG@20}

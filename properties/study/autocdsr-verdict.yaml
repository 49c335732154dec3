# Each history of MovieLens 100K is mixed with another user's, as a second domain. So merging can only hurt.
title: AutoCDSR's claim, on real histories with an unrelated domain mixed in
datasets:
  ml-100k: {unrelated_domain: true, eval_args: {split: {RS: [0.8, 0.1, 0.1]}}}
seeds: [1, 2, 3]
settings:
  lr_warmup_epochs: 4
  weight_average: 0.99
  mask_seen: true
  precision: bf16
  eval_step: 2
  stopping_step: 3
variants:
  SASRec:
  SASRec alone: {like: SASRec, single_domain: own}
  AutoCDSR:
  the authors' preference: {like: AutoCDSR, preference_count: 2, preference_index: 2}
  AutoCDSRPlus:
  BERT4Rec: &masked {mask_ratio: 0.4, eval_step: 5}
  BERT4Rec alone: {like: BERT4Rec, single_domain: own}
  AutoCDSR on BERT4Rec: {<<: *masked, model: AutoCDSR, backbone: BERT4Rec}

# The paper also has five merged Amazon domains. Convert them, and name the set with --dataset.
# For the table of negative transfer, add a variant with single_domain.
title: AutoCDSR's claim, with all controls
datasets: [kuairand-1k]
seeds: [1, 2, 3, 4, 5]
settings: {model: AutoCDSR}
variants:
  SASRec: {model: SASRec}
  AutoCDSR:
  AutoCDSRPlus: {model: AutoCDSRPlus}
  BERT4Rec: {model: BERT4Rec}
  AutoCDSR on BERT4Rec: {backbone: BERT4Rec}
  AutoCDSRPlus on BERT4Rec: {model: AutoCDSRPlus, backbone: BERT4Rec}
  weight 0.01: {penalty_weight: 0.01}
  weight 0.1: {penalty_weight: 0.1}
  weight 0.5: {penalty_weight: 0.5}
  weight 1: {penalty_weight: 1}
  permuted domains: {permute_domains: true}
  random pairs: {penalty: random_pairs}
  an entropy penalty: {penalty: entropy}
  SASRec blocked when scored: {model: SASRec, block_cross_domain: true}
  25% wrong domains: {corrupt_domains: 0.25}
  50% wrong domains: {corrupt_domains: 0.5}
  the authors' preference: {preference_count: 2, preference_index: 2}
  10 preferences: {preference_count: 10}
  with the item table: {pareto_item_table: true}
  the bottleneck alone: {model: AutoCDSRPlus, penalty_weight: 0}
  8 bottleneck tokens: {model: AutoCDSRPlus, bottleneck_tokens: 8}

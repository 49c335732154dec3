# The paper's other three sets are subsets of Google Local. Convert them, and name them with --dataset.
title: M2Rec's claim, with all controls
datasets:
  ml-1m: {tie_order: recbole, user_inter_num_interval: "[5,inf)", item_inter_num_interval: "[5,inf)"}
seeds: [1, 2, 3, 4, 5]
settings: {model: M2Rec, learning_rate: 0.001}
variants:
  Mamba4Rec: {model: Mamba4Rec}
  Mamba4Rec with 2 layers: {model: Mamba4Rec, num_layers: 2}
  SASRec: {model: SASRec}
  M2Rec: &paper {text_in_items: false, text_components: ~}
  the circular filter: {<<: *paper, filter_mode: circular}
  the released filter: {<<: *paper, filter_mode: channel}
  the time filter: {<<: *paper, filter_mode: time}
  the time filter on random times: {<<: *paper, filter_mode: time, randomise_times: true}
  the time filter on compressed times: {<<: *paper, filter_mode: time, time_scale: 0.01}
  no filter: {<<: *paper, filter_mode: none}
  cutoff 0.3: {<<: *paper, filter_cutoff: 0.3}
  2 layers: {<<: *paper, num_layers: 2}
  no text: {use_text: false}
  shuffled text: {<<: *paper, shuffle_text: true}
  another encoder: {<<: *paper, text_encoder: sentence-transformers/all-MiniLM-L6-v2}
  a fixed gate: {<<: *paper, text_gate: fixed}
  a gate by position: {<<: *paper, text_gate: position}
  fusion at the input: {<<: *paper, text_fusion: input}
  noisy embeddings: {<<: *paper, embedding_noise: 0.2}
  text in the items:

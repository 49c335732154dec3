title: STAR-Rec's claim, with the paper's sizes and all controls
datasets: [ml-1m, amazon-beauty, amazon-baby, amazon-video-games]
seeds: [1, 2, 3, 4, 5]
protocol: pop100_recbole
settings:
  model: STARRec
  learning_rate: 0.001
  eval_args: {mode: pop100}
  sampler: recbole
  tie_order: recbole
variants:
  STARRec: &paper {n_heads: 4, n_experts: 8}
  SASRec: {model: SASRec}
  Mamba4Rec: {model: Mamba4Rec}
  SIGMA: {model: SIGMA}
  LinRec: {model: LinRec}
  GRU4Rec: {model: GRU4Rec}
  no Mamba: {<<: *paper, use_mamba: false}
  no attention: {<<: *paper, use_attention: false}
  no similarity: {<<: *paper, similarity: none}
  no threshold: {<<: *paper, similarity_threshold: -1}
  no diversity loss: {<<: *paper, diversity_weight: 0}
  no experts: {n_heads: 4, feed_forward: none}
  one layer of the experts' size: {<<: *paper, feed_forward: dense}
  window 5: {<<: *paper, MAX_ITEM_LIST_LENGTH: 5}
  window 10: {<<: *paper, MAX_ITEM_LIST_LENGTH: 10}
  window 20: {<<: *paper, MAX_ITEM_LIST_LENGTH: 20}
  2 layers: {<<: *paper, n_layers: 2}
  3 layers: {<<: *paper, n_layers: 3}
  4 layers: {<<: *paper, n_layers: 4}

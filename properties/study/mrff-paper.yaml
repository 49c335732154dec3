title: MRFF's claim, with the paper's settings and all controls
datasets:
  kuairand-pure: {user_inter_num_interval: "[10,inf)"}
  kuaisar recommendation: {dataset: kuaisar, val_interval: {domain: [recommendation]}, user_inter_num_interval: "[10,inf)"}
  kuaisar search: {dataset: kuaisar, val_interval: {domain: [search]}, user_inter_num_interval: "[10,inf)"}
seeds: [1, 2, 3, 4, 5]
metric: [auc, logloss, recalibrated_logloss]
settings: {model: MRFF, preset: paper}
variants:
  FedSASRec: {model: FedSASRec}
  MRFF:
  FedNCF: {model: FedNCF}
  FedSASRec with FedProx: {model: FedSASRec, local_epochs: 5, proximal_weight: 0.01}
  FedHSTU: {model: FedHSTU}
  MRFF on HSTU: {backbone: HSTU}
  FedLLaMA: {model: FedLLaMA}
  MRFF on LLaMA: {backbone: LLaMA}
  one wide public layer: {model: FedSASRec, ffn_size: 100}
  two public layers: {model: FedSASRec, public_ffns: 2}
  a private head: {model: FedSASRec, private_head: true}
  no private layer: {private_ffn: false}
  no groups: {n_groups: 0, public_ffns: 1}
  no balance loss: {balance_weight: 0}
  a centred gate: {gate_centring: true, gate_learning_rate: 0.5}
  random groups: {routing: random}
  noise 0.5: {laplace_noise: 0.5}
  centralised: {model: FedSASRec, federation: central}

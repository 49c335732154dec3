title: MRFF's claim, with the paper's settings and all controls
datasets:
  kuairand-pure: {user_inter_num_interval: "[10,inf)"}
  kuaisar: {user_inter_num_interval: "[10,inf)"}
seeds: [1, 2, 3, 4, 5]
settings: {model: MRFF, preset: paper}
variants:
  FedSASRec: {model: FedSASRec}
  MRFF:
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
  random groups: {routing: random}
  noise 0.5: {laplace_noise: 0.5}
  centralised: {model: FedSASRec, federation: central}

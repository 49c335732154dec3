title: M2Rec's claim, at a small scale
datasets: [amazon-beauty]
seeds: [1, 2, 3]
protocol: full
settings: {model: M2Rec, preset: tuned, preset_version: 1, epochs: 20}
variants:
  Mamba4Rec: {model: Mamba4Rec}
  the paper's fusion:
    text_encoder: sentence-transformers/all-MiniLM-L6-v2
    text_in_items: false
    text_components: ~

datasets: [shop]
seeds: [1]
settings: {preset: tuned, epochs: 1, MAX_ITEM_LIST_LENGTH: 4, tensorboard: false}
variants:
  SASRec: {hidden_size: 4, inner_size: 4}

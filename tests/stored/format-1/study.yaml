datasets: [log]
seeds: [1, 2]
settings: {epochs: 2, MAX_ITEM_LIST_LENGTH: 4, tensorboard: false}
variants:
  Pop:
  GRU4Rec: {embedding_size: 4, hidden_size: 4}

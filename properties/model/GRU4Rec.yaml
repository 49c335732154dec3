embedding_size: 64
hidden_size: 128
num_layers: 1
dropout_prob: 0.3
learning_rate: 0.002

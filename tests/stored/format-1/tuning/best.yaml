# Validation NDCG@10: 0.757701
model: GRU4Rec
dataset: log
epochs: 2
learning_rate: 0.00031
embedding_size: 4
hidden_size: 4
num_layers: 1
dropout_prob: 0.3

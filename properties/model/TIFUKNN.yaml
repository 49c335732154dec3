# Its settings are in overall.yaml, because any model can be blended with it.
epochs: 1

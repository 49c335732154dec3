epochs: 1

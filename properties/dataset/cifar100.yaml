n_clients: 50

catalogue:
  summary: CIFAR-100, small colour images of 100 classes
  credit: Krizhevsky, Nair and Hinton; Krizhevsky (2009)
  terms: No formal licence. Cite "Learning Multiple Layers of Features from Tiny Images".
  format: cifar100
  urls:
    - https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz
  md5: {cifar-100-python.tar.gz: eb9058c3a382ffc7106e4002c42a8d85}
  counts: {samples: 60000, classes: 100}

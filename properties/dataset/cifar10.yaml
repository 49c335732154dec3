catalogue:
  summary: CIFAR-10, small colour images of ten classes
  credit: Krizhevsky, Nair and Hinton; Krizhevsky (2009)
  terms: No formal licence. Cite "Learning Multiple Layers of Features from Tiny Images".
  format: cifar10
  urls:
    - https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz
  md5: {cifar-10-python.tar.gz: c58f30108f718f92721af3b95e74349a}
  counts: {samples: 60000, classes: 10}

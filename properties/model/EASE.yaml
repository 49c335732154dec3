# The score of item a is Σⱼ `ease_decay`ʲ · B[hⱼ, a], where B is the ridge regression of each item on all others. Each
# item keeps its 1,000 largest weights. The time grows with the cube of `ease_items`, and the default needs up to 2 GB.

epochs: 1

# The score of item a is Σⱼ `knn_decay`ʲ · sim(hⱼ, a), where h₀ is the history's latest item or basket. The similarity
# is the cosine of the two sets of users. Like EASE, it never relates an item to itself, so it predicts few repeats.

epochs: 1

# The proximal term is the squared distance from the server's weights. The code of FedAli's authors gives it a weight of
# 1.

proximal_weight: 0.2

# Each block has a feed-forward layer that is private to the user, and one for each group. A gate picks the group, and a
# balance loss pushes the groups towards equal sizes. The paper's gate takes an argmax, so it gets no gradient from the
# clicks. The controls are `routing`, `balance_weight: 0`, `private_ffn: false`, and `n_groups: 0` with `public_ffns:
# 1`. FedSASRec with `ffn_size: 100` or `public_ffns: 2` has equal capacity.
#
# `--preset paper` gives the published settings. The defaults differ for these reasons. One step of a new Adam keeps
# only the gradient's signs, so the server runs Adam, and the gates use SGD. Private weights overfit at the shared rate.
# All users' inputs to a gate have a large part in common, which moves them from group to group together unless it is
# subtracted. AUC hardly changes, and selects badly calibrated rounds, so LogLoss selects the round.
#
# The authors' code crashes on its first batch. It also resets most weights in each round, and all its groups share one
# object. recx follows the paper, masks padding, and keeps the residual connection of the paper's figure. Under
# RecBole's own trainer, click models train centrally.

public_ffns: 0
private_ffn: true
n_groups: 4

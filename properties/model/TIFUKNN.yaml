# By Hu et al. The score is `tifu_alpha` times the user's own vector, plus the rest times the mean vector of the nearest
# users.

epochs: 1

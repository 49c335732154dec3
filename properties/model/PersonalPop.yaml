# The score is the number of the user's baskets that have the item. Validation adds an `own_half_life` if that is
# significantly better.

epochs: 1

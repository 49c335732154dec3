# The score of item a is Σⱼ wⱼ · ln(1 + V · C[hⱼ, a] / τ) + λ · ln(popularity of a). C counts how often a follows hⱼ,
# and V is the number of items. The matrix of this or any other counting model has at most 33 million entries. Past
# that, each item keeps its largest, with a warning.

epochs: 1

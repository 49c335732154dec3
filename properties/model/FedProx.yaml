proximal_weight: 0.2

prototype_weight: 1.0

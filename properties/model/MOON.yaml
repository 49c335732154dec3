contrast_weight: 1.0
temperature: 0.5

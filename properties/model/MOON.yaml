# It trains all local epochs, where the code of FedAli's authors trains one.

contrast_weight: 1.0
temperature: 0.5

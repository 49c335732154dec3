proximal_weight: 1.0            # How strongly a personal model is pulled towards the server's.

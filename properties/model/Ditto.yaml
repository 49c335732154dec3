# It doubles the local work. A client uploads only the first of its two models.

proximal_weight: 1.0            # How strongly a personal model is pulled towards the server's.

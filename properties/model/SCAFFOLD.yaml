# A client uploads its weights, and the change of its control variate.

"""`train --from`: a new run that starts from an earlier run's settings and weights."""

"""Studies that `recx study NAME` runs."""

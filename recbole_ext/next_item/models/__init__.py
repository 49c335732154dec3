"""Next-item models, one in each file."""
